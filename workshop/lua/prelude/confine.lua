-- Runs code that nobody has vetted, such as a model's, with only the functions that it is given.
--
-- The code runs under a meter, which may raise an error at any instruction but those of this file.
-- The meter is off outside the code, so a limit never cuts the scheduler's work short. What crosses
-- between the two is JSON text, so they share no table.
local bounded = require 'bounded'
local calls = require 'calls'
local errors = require 'errors'
local history = require 'history'
local json = require 'json'
local scheduler = require 'scheduler'
local stdlib = require 'stdlib'
local tables = require 'tables'
local tasks = require 'tasks'
local tools = require 'tools'

local CHUNK = '@script'
local LIMITS = { instructions = 200000000, bytes = 64 << 20, seconds = 10, calls = 5000 }
local MOST_CODE_BYTES, MOST_OUTPUT_BYTES, MOST_ARGUMENT_BYTES = 100000, 1 << 20, 8 << 20

local function line_now()
  for level = 2, 200 do
    local source, line = host.frame(level)
    if not source or source == CHUNK then return line end
  end
end

-- Running out of heap or of stack is a limit too, which no pcall may hide.
local function note_exhaustion(box, fault)
  if fault == 'not enough memory' then box.meter.halt('bytes') end
  if type(fault) ~= 'string' then return end
  if string.find(fault, 'stack overflow', 1, true) or fault == 'error in error handling' then
    box.meter.halt('stack')
  end
end

-- Calls `body` under the meter. Returns whether it succeeded, its value or error, and the line.
local function inside(box, body, ...)
  local line
  box.meter.start()
  local ok, value = xpcall(body, function(fault)
    line = line_now()
    return fault
  end, ...)
  if not ok then note_exhaustion(box, value) end
  box.meter.stop()
  return ok, value, line
end

local function check_limits(box)
  if box.meter.passed() then error('the script is ending', 0) end
end

-- Calls `body` from the code, with the meter off. Its error comes back as a new table.
local function outside(box, body, ...)
  box.calls = box.calls + 1
  if box.calls > box.limits.calls then box.meter.halt('calls') end
  check_limits(box)
  box.meter.stop()
  local ok, value = pcall(body, ...)
  if not ok then
    value = errors.caught(value)
    if errors.kind(value) == 'stopped' then
      box.stop = value
      box.meter.halt('stopped')
    end
    value = errors.new{ kind = errors.kind(value) or 'lua', message = stdlib.message_of(value) }
  end
  box.meter.start()
  check_limits(box)
  if not ok then error(value, 0) end
  return value
end

local function gate(box, run)
  local function answer(text)
    local task, given = scheduler.task, json.decode(text)
    task.loop, task.views = box.loop, nil
    local where = { arm = box.arms[task] or '', line = line_now() }
    return host.unhindered(json.encode, {
      value = run(where, given.first, given.second, given.third),
    })
  end
  return function(first, second, third)
    local text = json.encode{ first = first, second = second, third = third }
    if #text > MOST_ARGUMENT_BYTES then errors.misuse('the arguments are too large') end
    return json.decode(outside(box, answer, text)).value
  end
end

-- Every arm runs to its end, even if another has failed, so that no work is paid for and then lost.
local function run_arms(box, body, members)
  local path, outcomes, positions = box.arms[scheduler.task] or '', {}, {}
  for at = 1, #members do positions[at] = at end
  tasks.fanout(function(at)
    if box.meter.passed() then return end
    box.arms[scheduler.task] = path .. '/' .. at
    outcomes[at] = table.pack(inside(box, body, members[at], at))
    box.arms[scheduler.task] = nil
  end, positions)
  return outcomes
end

local function fanout(box, body, items)
  if type(body) ~= 'function' or type(items) ~= 'table' then
    errors.misuse('write fanout(function(item) ... end, items)')
  end
  local members, results, failures, in_array = {}, json.array{}, {}, true
  for key, value in stdlib.globals.pairs(items) do
    in_array = in_array and key == #members + 1
    if not in_array then value = { key = key, value = value } end
    members[#members + 1] = value
    box.arm_count = box.arm_count + 1
    if box.arm_count > box.limits.calls then box.meter.halt('calls') end
    check_limits(box)
  end
  local meta = {
    __tostring = function(result) return result.text end,
    __concat = function(left, right) return ('%s%s'):format(left, right) end,
  }
  for at, outcome in ipairs(outside(box, run_arms, box, body, members)) do
    local ok, value, line = table.unpack(outcome)
    if ok then
      local text = type(value) == 'number' and json.plain(value)
        or value == nil and '' or stdlib.display(value)
      local result = { ok = true, item = members[at], value = value, text = text }
      results[at] = setmetatable(result, meta)
    else
      failures[#failures + 1] = { at = at, fault = value, line = line }
    end
  end
  local first = failures[1]
  if not first then return results end
  local why = stdlib.message_of(errors.caught(first.fault))
  if first.line and not why:find('^script:%d') then
    why = ('script:%d: %s'):format(first.line, why)
  end
  error(('%s (in item %d; %d of %d items failed)'):format(why, first.at, #failures, #members), 0)
end

local function add_catching(box, env)
  local function unless_limited(ok, ...)
    if ok then return true, ... end
    note_exhaustion(box, (...))
    check_limits(box)
    return false, errors.caught((...))
  end
  local function catch(...) return unless_limited(pcall(...)) end
  env.pcall = catch
  function env.xpcall(body, handler, ...)
    local results = table.pack(catch(body, ...))
    if results[1] then return table.unpack(results, 1, results.n) end
    return false, (select(2, catch(handler, results[2])))
  end
end

-- The code gets its own copy of a module, which runs under the meter too.
local function add_modules(box, env, names, library)
  local loaded = {}
  function library.render() errors.misuse('a script has no text.render; use string.format') end
  function env.require(name)
    if loaded[name] then return loaded[name] end
    for _, known in ipairs(names) do
      if known == name then
        local found = outside(box, scheduler.look_up, 'module', { name = name })
        loaded[name] = assert(host.load(found.source, '=workshop/module', env))(name, library)
        return loaded[name]
      end
    end
    errors.misuse('a script can require only these: %s', table.concat(names, ', '))
  end
end

local function write(box, ...)
  local parts = table.pack(...)
  for at = 1, parts.n do parts[at] = stdlib.display(parts[at]) end
  local line = table.concat(parts, '\t')
  box.output_bytes = box.output_bytes + #line + 1
  if box.output_bytes > MOST_OUTPUT_BYTES then box.meter.halt('output') end
  check_limits(box)
  box.output[#box.output + 1] = line
end

-- A name that was never assigned is a slip, or something that only an agent has.
local function guard_globals(env)
  local assigned = {}
  return setmetatable(env, {
    __metatable = false,
    __index = function(_, name)
      if not assigned[name] then
        error(("attempt to use a nil value (global '%s')"):format(name), 2)
      end
    end,
    __newindex = function(_, name, value)
      assigned[name] = true
      rawset(env, name, value)
    end,
  })
end

local function globals_for(box, options, library)
  local env = tables.copy(stdlib.globals)
  env.string, env.table = bounded()
  env.math, env.utf8 = tables.copy(env.math), tables.copy(env.utf8)
  env.math.randomseed = function() end -- The generator is the run's.
  env.json = tables.copy(json.api)
  function env.print(...) write(box, ...) end
  function env.fanout(body, items) return (fanout(box, body, items)) end
  add_catching(box, env)
  add_modules(box, env, options.modules or {}, library)
  for owner, functions in tables.pairs(options.functions or {}) do
    env[owner] = {}
    for name, run in tables.pairs(functions) do env[owner][name] = gate(box, run) end
  end
  return guard_globals(env)
end

local function limits_from(given)
  local limits = tables.copy(LIMITS)
  given = errors.check_options(given, 'instructions bytes seconds calls', 'limits')
  for name, value in pairs(given) do
    limits[name] = errors.check_integer(value, 1, math.maxinteger, 'the limit on ' .. name)
  end
  return limits
end

local function run_chunk(box, chunk)
  local results = table.pack(chunk())
  if results[1] ~= nil then write(box, table.unpack(results, 1, results.n)) end
  check_limits(box)
end

local function explained(code, message)
  return scheduler.look_up('explain', { code = code, message = message })
end

local confine = {}

-- Returns { output }, and after a failure also `error` and perhaps `line`, or else `limit`.
-- Each of `options.functions` is called with where the call stands, and then with its arguments.
function confine.run(code, options, library)
  scheduler.check_can_wait('a script')
  if #errors.check(code, 'string', 'the code') > MOST_CODE_BYTES then
    return { output = '', error = ('the code is over %d bytes'):format(MOST_CODE_BYTES) }
  end
  local box = {
    limits = limits_from(options.limits), loop = scheduler.task.loop,
    calls = 0, arm_count = 0, arms = {}, output = {}, output_bytes = 0,
  }
  local env = globals_for(box, options, library)
  local chunk, why = host.load(errors.NO_TAIL_CALL .. code, CHUNK, env)
  local flaw = (not chunk or string.find(code, 'fanout', 1, true)) and explained(code) or {}
  if flaw.message or why then
    return { output = '', error = flaw.message or why, line = flaw.line }
  end
  box.meter = host.meter(box.limits, env.string)
  local ok, fault, line = inside(box, run_chunk, box, chunk)
  if not ok and not box.meter.passed() then
    fault = select(2, inside(box, function()
      return string.sub(stdlib.message_of(errors.caught(fault)), 1, 4000)
    end))
  end
  if box.stop then error(box.stop) end
  -- Where a script was at its limit is left out, so that a replay gives the very same text.
  local limit = box.meter.passed()
  if limit then return { output = '', limit = limit } end
  local output = table.concat(box.output, '\n')
  if ok then return { output = output } end
  local stated, message = string.match(tostring(fault), '^script:(%d+): (.*)')
  message = explained(nil, message or tostring(fault)).message
  return { output = output, error = message, line = tonumber(stated) or line }
end

-- The model's loop whose call is running now, as its rules bind the calls that a script makes.
function confine.caller()
  local loop = scheduler.task.loop or {}
  local caller = {
    workspace = loop.workspace,
    conversation = loop.list and history.conversation(loop.list).number or 0,
    effects = function() return calls.effects end,
  }
  for _, record in ipairs(loop.list or {}) do
    if type(record) == 'table' and record.role == 'user' then caller.latest_message = record end
  end
  function caller.permit(name, arguments)
    local refusal = loop.before_call
      and loop.before_call{ name = name, arguments = json.copy(arguments) }
    if refusal then
      errors.raise('tool', errors.check(refusal, 'string', 'what before_call returns'))
    end
  end
  function caller.find(wanted)
    local tool = tools.resolve_one(wanted, 'unbound_tool', 'call')
    local original = tool
    while original.wrapped do original = original.wrapped end
    return {
      spec = json.copy(tool.spec), untrusted = tool.untrusted, is_lua = not original.host,
      only_reads = tool.only_reads or tool.claims_no_effects,
    }
  end
  function caller.call(wanted, arguments)
    return calls.for_script(wanted, arguments, {
      raw = true, quiet = loop.quiet, speaker = loop.speaker, workspace = loop.workspace,
    })
  end
  return caller
end

return confine
