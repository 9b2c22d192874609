-- The library's entry: the names that scripts see, and the start and end of a run.
local agents = require 'agents'
local chains = require 'chains'
local errors = require 'errors'
local history = require 'history'
local json = require 'json'
local message_of = require('stdlib').message_of
local operator = require 'operator'
local scheduler = require 'scheduler'
local tasks = require 'tasks'
local tools = require 'tools'
local walk = require 'walk'
local world = require 'world'

require('scope').api = {
  agents = { run = agents.run },
  call = walk.call,
  commands = operator.commands,
  compactors = require('compactors').api,
  fanout = tasks.fanout,
  input = { ask = operator.ask },
  json = json.api,
  jump = walk.jump,
  list_from_section = walk.list_from_section,
  log = operator.log,
  messages = { new = history.new },
  models = require 'loop',
  print = operator.print,
  prompt = { list = walk.list_from_section, template = walk.template },
  require = agents.require,
  store = world.store,
  tasks = tasks,
  time = world.time,
  tools = tools.api,
  ui = operator.ui,
  untrusted = tools.fence,
  user_input = operator.user_input,
  workspace = world.workspace,
}

local main

local function finish(task, ok, value)
  task.state = 'done'
  if ok then
    local result = value ~= nil and json.text(value) or nil
    -- Infinity and NaN have no JSON, and stay text.
    local is_data = result and type(value) ~= 'string'
      and (type(value) ~= 'number' or value - value == 0) or nil
    return scheduler.send('end', {
      result = result, is_data = is_data, place = result and task.returned_at,
    })
  end
  local fault = errors.caught(value)
  scheduler.send('end', {
    cause = errors.cause(fault),
    error = {
      kind = tostring(errors.kind(fault) or 'lua'), message = message_of(fault),
      denied = errors.kind(fault) and fault.denied == true or nil,
      unknown = errors.kind(fault) and fault.unknown == true or nil,
      deadlock = errors.kind(fault) and fault.deadlock == true or nil,
      places = json.array(chains.places_of(task, value) or {}),
      arms = chains.places_of(task, value) and task.trace.arms or nil,
    },
  })
end

-- The likely cause is a task that failed before it could send. A resume may try that one again.
local function end_in_deadlock()
  local names, failed = {}, nil
  for at, task in ipairs(chains.with_descendants(main, {})) do
    names[at] = ("%s (in '%s')"):format(task.id, task.section)
    local chain = task.chain
    while chain and not failed do
      failed, chain = chains.unheard_failures(chain)[1], chain.caller
    end
  end
  local message = 'deadlock: every task waits for another: ' .. table.concat(names, ', ')
  if not failed then return finish(main, false, message) end
  message = ('%s\n  task %s had failed: %s'):format(message, failed.id, failed.why)
  local fault = { kind = errors.kind(failed.result) or 'lua', message = message, deadlock = true }
  finish(main, false, errors.new(fault, errors.cause(failed.result)))
end

local function start(run)
  math.randomseed(run.seed)
  local chain = chains.new('0')
  main = chains.task(chain, run.program.root.name, agents.adopt(chain, run, run.program), finish)
  scheduler.wake(main)
end

-- One step: take the start (request 0) or an answer, then run until every task waits.
return function(request, text)
  if request == 0 then start(json.decode(text)) else scheduler.answer(request, text) end
  if not scheduler.run() and main.state == 'running' then end_in_deadlock() end
end
