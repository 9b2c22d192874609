-- Runs tasks in turn until each waits for the host. Which runs when depends only on the order
-- of the host's answers, so the same answers always give the same run.
local errors = require 'errors'
local json = require 'json'
local tables = require 'tables'

local scheduler = {
  task = nil, -- the one that is running
  typed = false, -- whether, as of the last answer, the operator had typed something
}

local ready = tables.queue()
local open_requests, request_count = {}, 0
local holder -- the task whose answer must come before anything else runs

local function send(kind, body) host.send(kind, json.encode(body)) end

function scheduler.send(kind, body) host.unhindered(send, kind, body) end

function scheduler.emit(kind, fields, task)
  task, fields = task or scheduler.task, fields or {}
  fields.kind = kind
  scheduler.send('event', { task = task.id, section = task.section, event = fields })
end

function scheduler.wake(task)
  if task.queued then return end
  ready:push(task)
  task.queued = true
end

local function check_can_yield(what)
  if not host.can_yield() then
    errors.misuse("%s can't be used in a gsub callback or __tostring, where Lua can't wait; "
      .. 'call it before and keep the value', what)
  end
end

function scheduler.check_can_wait(what)
  check_can_yield(what)
  local scope = scheduler.task.scope
  if scope and scope.preparing then
    errors.misuse("%s can't run while %s loads; put it in a function", what, scope.preparing)
  end
end

-- Lets other tasks run until this one is woken. Callers test their condition again afterwards.
-- `on_drop` is called if the task is cancelled before it runs again.
function scheduler.park(blocked, on_drop)
  local task = scheduler.task
  task.blocked, task.on_drop = blocked, on_drop
  if blocked == 'tasks' or blocked == 'user_input' then task.waits = task.waits + 1 end
  host.yield()
  task.blocked, task.on_drop = nil, nil
end

-- The host is told which requests each request comes after, so that a later attempt knows what an
-- effect may depend on. It knows the order within a task, so only waits for others are sent.
local MOST_PASSED_ON = 16

-- Returns the requests that all of `task`'s further work comes after.
function scheduler.frontier(task)
  if task == scheduler.task and #(task.after or '') > MOST_PASSED_ON and host.can_yield() then
    scheduler.look_up('join', {}) -- Each of many tasks would otherwise repeat a long list.
  end
  local frontier = table.move(task.after or {}, 1, #(task.after or ''), 1, {})
  frontier[#frontier + 1] = task.last
  return frontier
end

function scheduler.follow(task, frontier)
  if not frontier[1] then return end
  task.after, task.is_after = task.after or {}, task.is_after or {}
  for _, id in ipairs(frontier) do
    if not task.is_after[id] then task.after[#task.after + 1], task.is_after[id] = id, true end
  end
end

-- Any other request, a new kind too, may be in a side effect when its task is cancelled.
local SAFE_TO_CUT_SHORT = {
  input = true, question = true, sleep = true, store = true, timer = true,
}

-- Sends a request without waiting. Its task is woken when `request.answer` is there.
function scheduler.post(op, args, hold)
  local task = scheduler.task
  local request, program = { id = request_count + 1, task = task }, task.chain.agent.program
  scheduler.send('request', {
    id = request.id, op = op, args = args, hold = hold, task = task.id, section = task.section,
    place = errors.places(1)[1] or program.file .. ':' .. program.root.line, after = task.after,
  })
  if task.after then task.last, task.after, task.is_after = request.id, nil, nil end
  request.asker, request.may_act = task.id, not (hold or SAFE_TO_CUT_SHORT[op])
  request_count, open_requests[request.id] = request.id, request
  task.requests = task.requests or {}
  task.requests[request.id] = request
  return request
end

function scheduler.withdraw(request)
  if request and open_requests[request.id] then
    open_requests[request.id], request.task.requests[request.id] = nil, nil
    scheduler.send('cancel', { id = request.id })
  end
end

function scheduler.withdraw_all(task)
  for _, request in tables.pairs(tables.copy(task.requests or {})) do
    scheduler.withdraw(request)
  end
end

-- Gives the current task the requests in which `tasks` have begun a side effect, so that cancelling
-- those tasks does not cut one short. Returns a function that waits until they are answered.
function scheduler.adopt_effects(tasks)
  local askers, by_asker, adopted, heir = {}, {}, {}, scheduler.task
  for _, task in ipairs(tasks) do
    -- The host knows a request by the task that made it, even if another has adopted it since.
    for _, request in tables.pairs(task.requests or {}) do
      if request.may_act then
        local own = by_asker[request.asker] or {}
        if not own[1] then askers[#askers + 1] = request.asker end
        own[#own + 1], by_asker[request.asker] = request, own
      end
    end
  end
  for _, id in ipairs(askers[1] and scheduler.look_up('under_way', { tasks = askers }) or {}) do
    for _, request in ipairs(by_asker[id]) do
      request.task.requests[request.id] = nil
      adopted[#adopted + 1], heir.requests[request.id], request.task = request, request, heir
    end
  end
  return function()
    for _, request in ipairs(adopted) do
      while not request.answer do scheduler.park('tasks') end
    end
  end
end

-- Makes `fault` the outcome of a request, unless it already has one.
function scheduler.give_up(request, fault)
  scheduler.withdraw(request)
  request.answer = request.answer or { error = fault }
end

function scheduler.outcome(request, blocked)
  while not request.answer do scheduler.park(blocked) end
  request.task.last = request.id
  if request.answer.slow then request.task.waits = request.task.waits + 1 end
  if not request.answer.error then return request.answer.value end
  local fault = errors.new(request.answer.error, request.id)
  if fault.kind == 'stopped' then request.task.chain.agent.stop = fault end
  error(fault)
end

-- Asks the host, while other tasks continue. `blocked` is what tasks.status calls the wait.
function scheduler.ask(op, args, blocked)
  scheduler.check_can_wait(blocked or op)
  return scheduler.outcome(scheduler.post(op, args), blocked)
end

-- Asks the host, and no other task runs meanwhile: to a script this is not a wait.
function scheduler.look_up(op, args)
  check_can_yield(op)
  local request = scheduler.post(op, args, true)
  holder = request.task
  return scheduler.outcome(request)
end

local function resume(task)
  scheduler.task = task
  local ended, ok, value = host.resume(task.thread)
  if ended then task:on_end(ok, value) end
end

function scheduler.answer(id, text)
  local request = assert(open_requests[id], 'an answer to no open request')
  open_requests[id], request.task.requests[id] = nil, nil
  local ok, answer = pcall(host.unhindered, json.decode, text)
  request.answer = ok and answer
    or { error = { kind = 'lua', message = tostring(errors.caught(answer)) } }
  scheduler.typed = request.answer.typed
  if holder then
    holder = nil
    resume(request.task)
  else
    scheduler.wake(request.task)
  end
end

-- Returns whether any answer is still to come.
function scheduler.run()
  while not holder do
    local task = ready:pop()
    if not task then break end
    task.queued = false
    if task.state == 'running' then resume(task) end
  end
  return next(open_requests) ~= nil
end

return scheduler
