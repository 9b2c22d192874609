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

-- Sends a request without waiting. Its task is woken when `request.answer` is there.
function scheduler.post(op, args, hold)
  local task = scheduler.task
  local request, program = { id = request_count + 1, task = task }, task.chain.agent.program
  scheduler.send('request', {
    id = request.id, op = op, args = args, hold = hold, task = task.id, section = task.section,
    place = errors.places(1)[1] or program.file .. ':' .. program.root.line,
  })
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

-- Makes `fault` the outcome of a request, unless it already has one.
function scheduler.give_up(request, fault)
  scheduler.withdraw(request)
  request.answer = request.answer or { error = fault }
end

function scheduler.outcome(request, blocked)
  while not request.answer do scheduler.park(blocked) end
  if request.answer.slow then request.task.waits = request.task.waits + 1 end
  if not request.answer.error then return request.answer.value end
  local fault = errors.new(request.answer.error, request.id)
  if fault.kind == 'stopped' then request.task.chain.agent.stop = fault end
  error(fault)
end

-- Asks the host, while other tasks go on. `blocked` is what tasks.status calls the wait.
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
