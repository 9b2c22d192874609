-- The `tasks` table and `fanout`.
local chains = require 'chains'
local errors = require 'errors'
local json = require 'json'
local scheduler = require 'scheduler'
local stdlib = require 'stdlib'
local tables = require 'tables'
local walk = require 'walk'

local tasks = {}

local function find_worker(target)
  local section = walk.find(target)
  if section.items then
    errors.misuse("'%s' is a list section, which has nothing to run; read it with "
      .. 'list_from_section', target)
  end
  return section
end

local function spawn_section(section, input, item, index, frontier)
  local chain, body = walk.branch(section, input, item, index)
  local details = { input = input, item = item, index = index, var = chain.var }
  return chains.spawn(chain, section.name, body, details, frontier)
end

local function spawn_function(body, arguments, details, frontier)
  local scope = scheduler.task.scope
  local task = chains.spawn(chains.child(), 'function', function()
    local ok, result = chains.traced(body, table.unpack(arguments, 1, arguments.n))
    if not ok then error(result, 0) end
    return result
  end, details, frontier)
  task.scope = scope
  return task
end

function tasks.spawn(target, ...)
  scheduler.check_can_wait('tasks.spawn')
  if type(target) == 'function' then
    return { task = spawn_function(target, table.pack(...), {}).id }
  end
  local options = errors.check_options(..., 'input item index', 'tasks.spawn')
  local index = options.index and errors.check_integer(options.index, 0, math.maxinteger, 'index')
  local task = spawn_section(find_worker(target), options.input, json.copy(options.item), index)
  return { task = task.id }
end

local function named(handle, self_allowed)
  local id = type(handle) == 'table' and handle.task or handle
  errors.check(id, 'string', 'the id of a task')
  if self_allowed and id == scheduler.task.id then return scheduler.task end
  return scheduler.task.chain.owned[id] or errors.raise('task_not_owned',
    ('task %s was not spawned by this chain, so it is not ours to use'):format(id), { task = id })
end

local function check_unconsumed(task)
  if task.consumed then
    errors.raise('task_consumed', ('the result of task %s was already delivered'):format(task.id),
      { task = task.id })
  end
end

-- Returns the tasks to watch, or nil when the wait is over.
local function until_any(members)
  return function()
    for _, task in ipairs(members) do
      if task.state ~= 'running' then return nil end
    end
    return members
  end
end

local function until_all(members)
  local at = 1
  return function()
    while members[at] and members[at].state ~= 'running' do at = at + 1 end
    return members[at] and { members[at] }
  end
end

-- Returns the set's tasks and whether time ran out.
local function wait(name, set, options, condition)
  scheduler.check_can_wait(name)
  local timeout = errors.check_options(options, 'timeout', name).timeout
  if timeout ~= nil then errors.check_seconds(timeout, 'the timeout of ' .. name) end
  local members = {}
  for at, handle in ipairs(errors.check(set, 'table', 'the set of ' .. name)) do
    members[at] = named(handle)
    check_unconsumed(members[at])
  end
  if not members[1] and (condition == until_any or next(tables.contents(set))) then
    errors.misuse('%s needs an array of at least one task', name)
  end
  if timeout then chains.next_id(scheduler.task.chain) end
  local to_watch, timer = condition(members), nil
  while true do
    local watched = to_watch()
    if not watched or timer and timer.answer then
      scheduler.withdraw(timer)
      return members, watched ~= nil
    end
    timer = timer or timeout and scheduler.post('timer', { seconds = timeout })
    chains.watch(watched)
  end
end

-- A slip in the script, as opposed to a failure that its author may have planned for.
local function is_mistake(fault)
  local kind = errors.kind(fault)
  return kind == 'lua' or kind == 'unbound_tool'
    or type(fault) == 'string' and (fault:find(':%d+: attempt to ') or fault:find(':%d+: bad arg'))
end

function tasks.when_any(set, options)
  for _, task in ipairs((wait('tasks.when_any', set, options, until_any))) do
    if task.state ~= 'running' then
      -- Nothing can tell whether a returned `ok` is looked at.
      if is_mistake(task.fault) then task.owner.unchecked[task.id] = task end
      return { task = task.id }, task.ok, chains.collect(task)
    end
  end
  return nil
end

-- What when_all gives for a task. A failure counts as unchecked until the script reads its `ok`.
local function outcome_of(task)
  local outcome = { task = task.id, ok = task.ok, result = task.result }
  if not task.why then return outcome end
  task.owner.unchecked[task.id] = task
  return tables.view_of('the outcome of a task', {
    __newindex = outcome,
    __index = function(_, key)
      if key == 'ok' then task.owner.unchecked[task.id] = nil end
      return outcome[key]
    end,
  })(outcome)
end

function tasks.when_all(set, options)
  local members, timed_out = wait('tasks.when_all', set, options, until_all)
  local results = json.array{}
  for at, task in ipairs(members) do
    if task.state ~= 'running' then results[at] = outcome_of(task) end
  end
  for at, task in ipairs(members) do
    if results[at] then chains.collect(task) end
  end
  return results, timed_out
end

function tasks.ready(handle) return named(handle).state ~= 'running' end

function tasks.cancel(handle) chains.cancel(named(handle)) end

function tasks.pending()
  local handles = chains.live_ids(scheduler.task.chain)
  for at, id in ipairs(handles) do handles[at] = { task = id } end
  return json.array(handles)
end

function tasks.note(text) scheduler.task.note = errors.check(text, 'string', 'a note') end

function tasks.status(handle)
  local task = named(handle, true)
  local has_begun = task.state == 'running' and task.scope
  return {
    target = task.target, state = task.state, ok = task.ok, note = task.note,
    section = has_begun and task.section or nil, blocked = task.blocked,
    turns = task.turns, depth = task.depth, tasks = json.array(chains.child_ids(task)),
  }
end

function tasks.events(handle, options)
  local last = errors.check_options(options, 'last', 'tasks.events').last
  last = last and errors.check_integer(last, 0, math.maxinteger, 'last')
  return scheduler.look_up('events', { task = named(handle, true).id, last = last })
end

function tasks.concurrency(limit)
  local chain = scheduler.task.chain
  local current = chain.limit or chain.agent.run.fanout_arms
  if limit == nil then return current end
  limit = errors.check_integer(limit, 1, math.maxinteger, 'the limit')
  if limit > current and not chain.agent.was_told_of_limit then
    chain.agent.was_told_of_limit = true
    local why = current < chain.agent.run.fanout_arms and 'it was lowered, and cannot be raised'
      or 'fanout_arms under [limits] allows more'
    local message = ('tasks.concurrency(%d) gives only %d: %s'):format(limit, current, why)
    scheduler.emit('warning', { message = message })
  end
  chain.limit = math.min(current, limit)
  return chain.limit
end

function tasks.channel()
  local values, receivers, closed = tables.queue(), tables.queue(), false
  local channel = {}

  -- Returns whether a task was waiting.
  local function wake_next()
    for receiver in receivers.pop, receivers do
      if receiver.task.state == 'running' then
        receiver.woken = true
        scheduler.wake(receiver.task)
        return true
      end
    end
  end

  local function take_a_turn()
    scheduler.check_can_wait('receive')
    local receiver = { task = scheduler.task }
    local function pass_turn_on() return receiver.woken and wake_next() end
    receivers:push(receiver)
    repeat scheduler.park('tasks', pass_turn_on) until receiver.woken
  end

  function channel.send(_, value)
    if closed then errors.misuse("can't send on a closed channel") end
    if value == nil then
      errors.misuse("can't send nil, which means closed; use channel:send(value)")
    end
    values:push{ value = value, after = scheduler.frontier(scheduler.task) }
    wake_next()
  end

  -- As an iterator, it is passed the value that it gave before.
  function channel.receive(_, given)
    if type(given) == 'table' and next(given) == 'timeout' and not next(given, 'timeout') then
      errors.misuse('receive has no timeout; spawn it, and wait with tasks.when_any')
    end
    while true do
      local sent = values:pop()
      if sent then scheduler.follow(scheduler.task, sent.after) end
      if sent or closed then return sent and sent.value end
      take_a_turn()
    end
  end

  function channel.close()
    closed = true
    while wake_next() do end
  end

  return channel
end

local function mistaken_for_value()
  errors.misuse('a result of fanout is {text, value, ok, item}; '
    .. 'what the arm returned is its .value')
end

-- Taken for what the arm returned, a result would give nil for a field and 0 for its length.
local function field_of_result(result, key)
  local fields = tables.contents(result)
  if fields[key] ~= nil or key == 'value' then return fields[key] end
  local value = fields.value
  if type(value) == 'string' and string[key]
    or type(value) == 'table' and rawget(tables.contents(value), key) ~= nil then
    mistaken_for_value()
  end
end

local result_meta = {
  __index = field_of_result,
  __tostring = function(result) return result.text end,
  __concat = function(left, right) return ('%s%s'):format(left, right) end,
}
for operator in ('len add sub mul div idiv mod pow unm lt le'):gmatch('%a+') do
  result_meta['__' .. operator] = mistaken_for_value
end
local arm_result = tables.view_of('the result of an arm', result_meta)

-- A section gets copies. A function gets the members themselves, as it does from tasks.spawn.
local function members_of(collection, is_copied)
  errors.check(collection, 'table', 'the collection of fanout')
  local members, in_array = {}, true
  for key, value in stdlib.globals.pairs(collection) do
    in_array = in_array and key == #members + 1
    if not in_array then value = { key = key, value = value } end
    if is_copied then value = json.copy(value) end
    members[#members + 1] = value
  end
  return members
end

-- The error itself passes unchanged, so what names its item goes beside it, in the trace.
local function fail_with(arm, member)
  local trace = chains.places_of(arm, arm.result) and arm.trace or { places = {} }
  local arms = tables.copy(trace.arms or {})
  local item = type(member) == 'string' and json.encode(member) or stdlib.display(member)
  arms[#arms + 1] = { section = arm.target, index = arm.position, item = item }
  arm.trace = { fault = arm.result, places = trace.places, arms = arms }
  if errors.kind(arm.result) then arm.result.item, arm.result.index = member, arm.position end
  chains.reraise(arm)
end

local function text_of(value)
  if value == nil then return '' end
  return type(value) == 'number' and json.plain(value) or stdlib.display(value)
end

local function result_of(arm, member, is_section)
  local fields = { ok = arm.ok, item = member, exhausted = not arm.ok }
  if not arm.ok then
    if errors.kind(arm.result) ~= 'tool_loop_exhausted' then fail_with(arm, member) end
    local fault = chains.collect(arm)
    fault.item, fault.index = member, arm.position
    -- A nil would pass for the arm's answer, and leave a gap in the run's result.
    local function lacks_value(_, key)
      if key == 'value' then error(fault, 0) end
    end
    setmetatable(fields, { __index = lacks_value })
    fields.text = '## ' .. text_of(member)
      .. '\n\nUNKNOWN\n\n(section incomplete: tool loop exhausted)'
    return arm_result(fields)
  end
  local value = arm.result
  if is_section then value = arm.chain.value end
  fields.text = text_of(value)
  if type(value) == 'string' then
    setmetatable(fields, { __index = { value = value } }) -- As JSON, it has the text only once.
  else
    fields.value = value
  end
  return arm_result(fields)
end

local function spawn_arm(section, body, member, index, frontier)
  if section then return spawn_section(section, nil, json.copy(member), index, frontier) end
  -- A function of ours, such as store.read, would take the position for an option.
  local source = host.source_of(body)
  local is_ours = errors.is_library(source) or source == '=[C]'
  local arguments = { member, index, n = is_ours and 1 or 2 }
  return spawn_function(body, arguments, { index = index }, frontier)
end

function tasks.fanout(worker, collection)
  scheduler.check_can_wait('fanout')
  if type(worker) == 'table' then
    errors.misuse('fanout takes the section or the function first, and then the items')
  end
  local section = type(worker) ~= 'function' and find_worker(worker)
  local members = members_of(collection, section)
  if #members == 0 then return json.array{} end
  local task, limit = scheduler.task, tasks.concurrency()
  local owner, earlier_children = task.chain, task.chain.children
  local results, arms, started, before = json.array{}, {}, 0, scheduler.frontier(task)
  local label = section and section.name or task.section

  local function report(done)
    scheduler.emit('progress', { label = label, done = done, total = #members }, task)
  end
  local function report_end() report(#members) end

  local ok, fault = pcall(function()
    while started < #members or arms[1] do
      while started < #members and #arms < limit do
        started = started + 1
        arms[#arms + 1] = spawn_arm(section, worker, members[started], started, before)
        arms[#arms].position = started
      end
      report(started - #arms)
      chains.watch(arms, report_end)
      local running = {}
      for _, arm in ipairs(arms) do
        if arm.state == 'running' then
          running[#running + 1] = arm
        else
          owner.owned[arm.id] = nil
          scheduler.follow(task, scheduler.frontier(arm))
          results[arm.position] = result_of(arm, members[arm.position], section)
        end
      end
      arms = running
    end
  end)
  chains.cancel_after_failure(arms, fault, function()
    for _, arm in ipairs(arms) do chains.cancel(arm) end
  end)
  -- How many arms had started by a failure is a matter of timing, which later ids must not be.
  owner.children = earlier_children + #members
  report_end()
  if not ok then error(fault, 0) end
  return results
end

tasks.join, tasks.join_any = tasks.when_all, tasks.when_any

return tasks
