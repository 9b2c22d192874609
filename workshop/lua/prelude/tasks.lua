-- The `tasks` table and `fanout`.
local chains = require 'chains'
local errors = require 'errors'
local json = require 'json'
local scheduler = require 'scheduler'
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

local function spawn_section(section, input, item, index)
  local chain, body = walk.branch(section, input, item, index)
  local details = { input = input, item = item, index = index, var = chain.var }
  return chains.spawn(chain, section.name, body, details)
end

local function spawn_function(body, ...)
  local scope, arguments = scheduler.task.scope, table.pack(...)
  local task = chains.spawn(chains.child(), 'function', function()
    local ok, result = chains.traced(body, table.unpack(arguments, 1, arguments.n))
    if not ok then error(result, 0) end
    return result
  end, {})
  task.scope = scope
  return task
end

function tasks.spawn(target, ...)
  scheduler.check_can_wait('tasks.spawn')
  if type(target) == 'function' then return { task = spawn_function(target, ...).id } end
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

local function deliver(task)
  local result = task.result
  task.consumed, task.result = true, nil
  return result
end

-- Waits until `enough` of the set have ended. Returns the set's tasks and whether time ran out.
local function wait(name, set, options, enough)
  scheduler.check_can_wait(name)
  local timeout = errors.check_options(options, 'timeout', name).timeout
  if timeout ~= nil and not (type(timeout) == 'number' and timeout >= 0 and timeout < math.huge) then
    errors.misuse('the timeout of %s must be 0 or more seconds', name)
  end
  local members = {}
  for at, handle in ipairs(errors.check(set, 'table', 'the set of ' .. name)) do
    members[at] = named(handle)
    check_unconsumed(members[at])
  end
  if not members[1] then errors.misuse('%s needs an array of at least one task', name) end
  if timeout then chains.next_id(scheduler.task.chain) end
  local timer
  while true do
    local ended = 0
    for _, task in ipairs(members) do
      if task.state ~= 'running' then ended = ended + 1 end
    end
    local done = ended >= (enough or #members)
    if done or timer and timer.answer then
      scheduler.withdraw(timer)
      return members, not done
    end
    timer = timer or timeout and scheduler.post('timer', { seconds = timeout })
    chains.watch(members)
  end
end

function tasks.when_any(set, options)
  for _, task in ipairs((wait('tasks.when_any', set, options, 1))) do
    if task.state ~= 'running' then return { task = task.id }, task.ok, deliver(task) end
  end
  return nil
end

function tasks.when_all(set, options)
  local members, timed_out = wait('tasks.when_all', set, options)
  local results = {}
  for at, task in ipairs(members) do
    if task.state ~= 'running' then
      results[at] = { task = task.id, ok = task.ok, result = task.result }
    end
  end
  for at, task in ipairs(members) do
    if results[at] then deliver(task) end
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
    target = task.target, state = task.state, ok = task.ok, section = has_begun and task.section or nil,
    blocked = task.blocked, turns = task.turns, depth = task.depth, note = task.note,
    tasks = json.array(chains.live_ids(task.chain)),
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
  chain.limit = math.min(current, errors.check_integer(limit, 1, math.maxinteger, 'the limit'))
  return chain.limit
end

function tasks.channel()
  local values, first, last, closed, receivers = {}, 1, 0, false, {}
  local channel = {}
  function channel.send(_, value)
    if closed then errors.misuse("can't send on a closed channel") end
    if value == nil then errors.misuse("can't send nil, which means closed; use channel:send(value)") end
    last = last + 1
    values[last] = value
    scheduler.wake_all(receivers)
  end
  function channel.receive()
    while first > last and not closed do
      scheduler.check_can_wait('receive')
      receivers[#receivers + 1] = scheduler.task
      scheduler.park('tasks')
    end
    if first > last then return nil end
    local value = values[first]
    values[first], first = nil, first + 1
    return value
  end
  function channel.close()
    closed = true
    scheduler.wake_all(receivers)
  end
  return channel
end

local arm_result = tables.view_of('the result of an arm', {
  __tostring = function(result) return result.text end,
})

local function members_of(collection)
  errors.check(collection, 'table', 'the collection of fanout')
  local members = {}
  for key, value in tables.pairs(collection) do
    local member = value
    if key ~= #members + 1 then member = { key = key, value = value } end
    members[#members + 1] = json.copy(member)
  end
  if #members == 0 then errors.misuse('fanout needs a collection with at least one member') end
  return members
end

local function result_of(arm, member)
  if arm.ok then return arm_result{ text = arm.result, ok = true, item = member, exhausted = false } end
  if errors.kind(arm.result) ~= 'tool_loop_exhausted' then chains.reraise(arm) end
  local text = '## ' .. json.text(member) .. '\n\nUNKNOWN\n\n(section incomplete: tool loop exhausted)'
  return arm_result{ text = text, ok = false, item = member, exhausted = true }
end

function tasks.fanout(worker, collection)
  scheduler.check_can_wait('fanout')
  local section, members = find_worker(worker), members_of(collection)
  local owner, limit = scheduler.task.chain, tasks.concurrency()
  local results, arms, started, done = {}, {}, 0, 0
  local function report(count)
    scheduler.emit('progress', { label = section.name, done = count, total = #members })
  end
  local ok, fault = pcall(function()
    while done < #members do
      while started < #members and #arms < limit do
        started = started + 1
        arms[#arms + 1] = spawn_section(section, nil, json.copy(members[started]), started)
        arms[#arms].position = started
      end
      report(done)
      chains.watch(arms)
      for _, arm in ipairs(tables.copy(arms)) do
        if arm.state ~= 'running' then
          results[arm.position], done = result_of(arm, members[arm.position]), done + 1
          tables.without(arms, arm)
          owner.owned[arm.id] = nil
        end
      end
    end
  end)
  for _, arm in ipairs(arms) do chains.cancel(arm) end
  report(#members)
  if not ok then error(fault, 0) end
  return results
end

tasks.join, tasks.join_any = tasks.when_all, tasks.when_any

return tasks
