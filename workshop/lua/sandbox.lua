-- The wall around a run. All that is inside, the language library too, may come from a stranger's
-- recording, so it gets no Python object and no way to load bytecode or to outlast a cancel.
-- Only scalars cross: answers come in through `step`, and the rest leaves through `send`.
--
-- One run follows another in this state, each in a world of its own. Worlds share functions, which
-- can't be changed, and never a table.
local set_cap = ...

local sethook, getinfo = debug.sethook, debug.getinfo
local POLL_EVERY, METER_EVERY = 20000, 1000
local NEVER_INTERRUPTED = { ['=workshop/sandbox'] = true, ['=workshop/confine'] = true }

string.dump = nil
local string_meta = getmetatable('')
string_meta.__metatable = false

-- The host compiles each module of the library from its text, and gives the bytecode or the fault.
local chunks, faults = {}, {}

local function add_module(name, bytecode, fault)
  chunks[name], faults[name] = bytecode and assert(load(bytecode, name, 'b', {})), fault
end

local function run_module(name, globals)
  local chunk = assert(chunks[name], faults[name] or 'the library has no such module')
  debug.upvaluejoin(chunk, 1, function() return globals end, 1)
  return chunk()
end

local function copy(source)
  local result = {}
  for key, value in next, source do result[key] = value end
  return result
end

local function checked_setmetatable(value, meta)
  -- Finalisers run with hooks off, where nothing could stop them.
  if type(meta) == 'table' and rawget(meta, '__gc') ~= nil then error('__gc is not allowed', 2) end
  return setmetatable(value, meta)
end

local cap = 0

local function limit_heap(bytes)
  local before = cap
  if bytes ~= before then
    cap = bytes
    set_cap(bytes)
  end
  return before
end

local function heap_bytes() return collectgarbage('count') * 1024 end

-- Counts what confined code uses between each `start` and `stop`, and ends it at a limit.
-- Memory is what a full collection leaves, so it does not depend on when the collector last ran.
-- The clock is only for work that takes few instructions, such as joining huge strings in a loop.
local function new_meter(instructions, bytes, seconds, poll, on_start, on_stop)
  collectgarbage()
  local meter, most_bytes, deadline, passed = {}, heap_bytes() + bytes, math.huge, nil

  function meter.halt(limit) passed = passed or limit end

  function meter.passed()
    if not passed and heap_bytes() > most_bytes then
      collectgarbage()
      if heap_bytes() > most_bytes then passed = 'bytes' end
    end
    return passed
  end

  local function tick()
    poll()
    instructions = instructions - METER_EVERY
    if instructions < 0 then meter.halt('instructions') end
    if os.clock() > deadline then meter.halt('seconds') end
    if not meter.passed() then return end
    sethook(tick, '', 1) -- Not even a __close handler gets any further.
    if not NEVER_INTERRUPTED[getinfo(2, 'S').source] then error('the script is ending', 0) end
  end

  function meter.start()
    on_start()
    deadline = os.clock() + seconds
    sethook(tick, '', passed and 1 or METER_EVERY)
  end

  function meter.stop()
    sethook(poll, '', POLL_EVERY)
    on_stop()
  end

  return meter
end

-- Returns the function that takes the new world one step on.
local function new_world(deliver, is_cancelled, was_unedited, heap_limit)
  -- The library has more room than scripts, so that it can still report their running out.
  local library_limit = heap_limit * 3 + 8 * 1024 * 1024
  local cancelled = false

  local function poll()
    cancelled = cancelled or is_cancelled()
    if cancelled then error('cancelled', 0) end
  end

  -- Whatever catches errors goes through here, so that a cancel can't be caught.
  local function unless_cancelled(ok, ...)
    if not ok then poll() end
    return ok, ...
  end

  -- Stored runs keep their own copy of the library, so `host` may gain functions but lose none.
  local host = { yield = coroutine.yield, can_yield = coroutine.isyieldable }

  function host.send(kind, text)
    assert(type(kind) == 'string' and type(text) == 'string')
    deliver(kind, text)
    poll()
  end

  function host.was_unedited(round) return was_unedited(math.tointeger(round)) end

  function host.load(code, name, env) return load(code, name, 't', env or {}) end

  function host.coroutine(body)
    local thread = coroutine.create(body)
    sethook(thread, poll, '', POLL_EVERY)
    return thread
  end

  -- Returns whether the thread has ended, and what it returned or raised.
  function host.resume(thread)
    local before = limit_heap(heap_limit)
    local ok, value = coroutine.resume(thread)
    limit_heap(before)
    return coroutine.status(thread) == 'dead', unless_cancelled(ok, value)
  end

  -- For the library's own bounded work on a script's data: more room, and no hook to slow it.
  function host.unhindered(work, ...)
    local before = limit_heap(library_limit)
    sethook()
    local ok, first, second = pcall(work, ...)
    sethook(poll, '', POLL_EVERY)
    limit_heap(before)
    if not ok then error(first, 0) end
    return first, second
  end

  function host.frame(level)
    local info = getinfo(level + 1, 'Sl')
    if info then return info.source, info.currentline end
  end

  function host.source_of(body) return getinfo(body, 'S').source end

  function host.takes(body, count)
    local info = getinfo(body, 'u')
    return info.isvararg or info.nparams >= count
  end

  local inside = {
    host = host, string = copy(string), table = copy(table), math = copy(math), utf8 = copy(utf8),
    assert = assert, error = error, getmetatable = getmetatable, ipairs = ipairs, next = next,
    pairs = pairs, rawequal = rawequal, rawget = rawget, rawset = rawset, select = select,
    setmetatable = checked_setmetatable, tonumber = tonumber, tostring = tostring, type = type,
    _VERSION = _VERSION,
  }
  string_meta.__index = inside.string
  math.randomseed(0)

  function inside.pcall(...) return unless_cancelled(pcall(...)) end
  function inside.xpcall(...) return unless_cancelled(xpcall(...)) end

  -- While the meter runs, strings find their methods in `methods`.
  function host.meter(limits, methods)
    local bytes = math.min(limits.bytes, heap_limit // 4)
    return new_meter(tonumber(limits.instructions), tonumber(bytes), tonumber(limits.seconds), poll,
      function() string_meta.__index = methods end,
      function() string_meta.__index = inside.string end)
  end

  local loaded = {}

  function inside.require(name)
    if loaded[name] == nil then loaded[name] = run_module(name, inside) or true end
    return loaded[name]
  end

  local function advance(request, text) inside.require('main')(request, text) end

  -- The cap is off whenever Python pushes data: running out of memory there aborts the process.
  return function(request, text)
    limit_heap(library_limit)
    sethook(poll, '', POLL_EVERY)
    local ok, fault = pcall(advance, request, text)
    sethook()
    limit_heap(0)
    if not ok then return type(fault) == 'string' and fault or 'an error with no message' end
  end
end

return add_module, new_world
