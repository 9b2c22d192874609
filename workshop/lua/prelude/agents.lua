-- Running an agent, as the run's own or as a task of it, and loading its modules.
local chains = require 'chains'
local errors = require 'errors'
local history = require 'history'
local json = require 'json'
local loop = require('loop').loop
local operator = require 'operator'
local scheduler = require 'scheduler'
local scopes = require 'scope'
local tools = require 'tools'
local walk = require 'walk'
local world = require 'world'

local agents = {}

local function chat_in_prose(chain)
  local program = chain.agent.program
  scheduler.task.scope = scopes.new(chain, program.root)
  tools.api.add(program.offered)
  local talk = history.new()
  if program.system ~= '' then talk:system(program.system) end
  while true do
    local text, available = operator.user_input()
    if not available then return end
    pcall(loop, talk:user(text))
  end
end

-- Makes `chain` the main chain of `program`, and returns the function that runs it.
function agents.adopt(chain, run, program)
  local agent = { run = run, program = program, always = {}, host_tools = {} }
  agent.modules, agent.loading = {}, {}
  chain.agent, agent.main_chain = agent, chain

  -- Ends the agent at once from any of its tasks, in a way that pcall can't catch.
  function agent.complete()
    chains.complete(agent.task)
    scheduler.park()
  end

  return function()
    agent.task, scheduler.task.section = scheduler.task, program.root.name
    if program.input then world.store.write(program.input.path, program.input.text) end
    program.input = nil
    return (program.system and chat_in_prose or walk.agent)(chain)
  end
end

function agents.run(name, text, options)
  scheduler.check_can_wait('agents.run')
  options = errors.unless_spilled(options)
  options = errors.check_options(options, 'args model workspace speaker', 'agents.run')
  if text ~= nil then errors.check(text, 'string', 'the text of agents.run') end
  local model, workspace = options.model, options.workspace
  if type(model) == 'table' then model = model.name end
  if type(workspace) == 'table' then workspace = workspace.path end

  local parent, chain = scheduler.task.chain.agent, chains.child()
  local role = parent.program.roles[model]
  if role and not role.bound then model = nil end
  model = model and errors.check(model, 'string', 'the model') or parent.model
  local program = scheduler.look_up('agent', {
    name = errors.check(name, 'string', 'the name of an agent'), text = text,
    args = options.args and json.copy(errors.check(options.args, 'table', 'args')), model = model,
  })
  if program.store:find('^run/') then program.store = program.store .. '-' .. chain.id end
  local body = agents.adopt(chain, parent.run, program)
  local agent = chain.agent
  agent.is_sub_agent, agent.text = true, text
  agent.speaker = errors.check(options.speaker or name, 'string', 'the speaker')
  agent.model = model or program.model
  agent.workspace = workspace and errors.check(workspace, 'string', 'the workspace')
    or parent.workspace

  local task = chains.spawn(chain, name, body, { input = text, is_agent = true })
  while task.state == 'running' do chains.watch{ task } end
  task.owner.owned[task.id] = nil
  scheduler.follow(scheduler.task, scheduler.frontier(task))
  if not task.ok then chains.reraise(task) end
  -- A chat catches these to continue, but its caller must hear of them.
  if agent.stop then
    parent.stop = agent.stop
    error(agent.stop)
  end
  if task.result ~= nil then return task.result end
  if agent.failure and not agent.has_replied then error(agent.failure, 0) end
  return agent.last_reply or ''
end

-- Modules

-- What the built-in modules borrow from this library. Every module is given it, so that a copy of
-- one works too. Runs and such copies keep their text, so it may gain functions but lose none.
local function helpers()
  return {
    array = json.array, plain = json.plain, misuse = errors.misuse, check = errors.check,
    check_integer = errors.check_integer, check_options = errors.check_options,
  }
end

local function module_library()
  local library = helpers()
  function library.render(template, values)
    return scopes.render(scheduler.task.scope, template, values)
  end
  -- Few runs confine a script, so the others don't load the code for it.
  function library.confine(code, given) return require('confine').run(code, given, helpers()) end
  function library.caller() return require('confine').caller() end
  return library
end

-- A built-in module such as csv counts as part of the library, so errors cite its caller's line.
local function chunk_name(file)
  local built_in = file:match('^builtin/lib/(%a+)%.lua$')
  return built_in and '=workshop/' .. built_in or '@' .. file
end

local function run_module(name)
  local scope = scheduler.task.scope
  local found = scheduler.look_up('module', { name = name })
  local code = errors.NO_TAIL_CALL .. found.source
  local chunk = assert(host.load(code, chunk_name(found.file), scopes.globals(scope.chain)))
  -- While it loads nothing may wait, so no other task can meet a module that is half loaded.
  local was_preparing = scope.preparing
  scope.preparing = 'a module'
  local ok, value = chains.traced(chunk, name, module_library())
  scope.preparing = was_preparing
  if not ok then error(value, 0) end
  return value == nil or value
end

-- Each agent of a run loads its own copy, once, with globals of its own.
local function load_once(name)
  local agent = scheduler.task.chain.agent
  if agent.modules[name] ~= nil then return agent.modules[name] end
  local loading = agent.loading
  for at, outer in ipairs(loading) do
    if outer == name then
      errors.misuse('these modules require each other: %s, %s; move what they share into another',
        table.concat(loading, ', ', at), name)
    end
  end
  loading[#loading + 1] = name
  local ok, value = pcall(run_module, name)
  loading[#loading] = nil
  if not ok then error(value, 0) end
  agent.modules[name] = value
  return value
end

-- `require`: a module of the agents folder, or else a section of this file.
function agents.require(target)
  local is_section = errors.check(target, 'string', 'the name of a module'):find('^%s*#')
  return (is_section and walk.require or load_once)(target)
end

return agents
