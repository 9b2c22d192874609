-- Model handles, and the single round on which infer, chat and loop are built.
local errors = require 'errors'
local history = require 'history'
local scheduler = require 'scheduler'
local tables = require 'tables'

local models = { methods = {} } -- loop.lua adds the methods of a handle

-- A choice is what a handle stands for: {name, role, temperature, max_tokens}.
-- With no name it is the operator's selected model.
local choices = setmetatable({}, { __mode = 'k' })

function models.facts(choice)
  return scheduler.look_up('model', { model = choice.name, role = choice.role and true })
end

function models.id_of(choice)
  if choice.name and not choice.role then return choice.name end
  choice.id = choice.id or models.facts(choice).id
  return choice.id
end

local function window_of(choice)
  local ok, facts = pcall(models.facts, choice)
  if not ok and errors.kind(facts) ~= 'internal' then error(facts, 0) end
  return ok and facts.context or nil
end

local MAY_BE_NIL = { thinking = true, temperature = true, max_tokens = true }

local new_handle = tables.view_of('a model handle', {
  __tostring = function(handle) return handle.name end,
  __index = function(handle, field)
    local value = tables.contents(handle)[field]
    if value ~= nil or MAY_BE_NIL[field] then return value end
    if field == 'model_id' then return models.id_of(choices[handle]) end
    if field == 'context' then return window_of(choices[handle]) end
    return models.methods[field] or errors.misuse("a model handle has no field '%s'", field)
  end,
})

local function handle_for(name, options)
  if errors.check(name, 'string', 'the name of a model') == '' or name:find('[\0-\31\127]') then
    errors.misuse('the name of a model must be non-empty, with no control characters')
  end
  local role = scheduler.task.chain.agent.program.roles[name]
  local handle = new_handle{
    name = name, label = name, model_id = not role and name or nil,
    description = role and role.description or name,
    capabilities = tables.copy(role and role.keywords or {}),
    thinking = role and role.thinking,
    temperature = options.temperature, max_tokens = options.max_tokens,
  }
  choices[handle] = {
    name = name, role = role, temperature = options.temperature, max_tokens = options.max_tokens,
  }
  return handle
end

function models.is_handle(value) return choices[value] ~= nil end

function models.get(name) return handle_for(name, {}) end

function models.check_max_tokens(count)
  if count ~= nil then return errors.check_integer(count, 1, 0xFFFFFFFF, 'max_tokens') end
end

function models.use(name, options)
  options = errors.check_options(options, 'temperature max_tokens', 'models.use')
  local temperature = options.temperature
  local fits = type(temperature) == 'number' and temperature >= 0 and temperature <= 2
  if temperature ~= nil and not fits then
    errors.misuse('temperature must be a number from 0 to 2')
  end
  local handle = handle_for(choices[name] and choices[name].name or name, {
    temperature = temperature, max_tokens = models.check_max_tokens(options.max_tokens),
  })
  scheduler.task.scope.model = handle
  return handle
end

function models.default(label, description)
  local agent = scheduler.task.chain.agent
  local roles = agent.program.roles
  if not roles[errors.check_name(label, 'the role')] and description == nil then
    errors.misuse("no role '%s' is declared; add it under models: in the frontmatter", label)
  end
  if agent.default and agent.default.name ~= label then
    errors.misuse("the default is already '%s'; models.use picks another for one section",
      agent.default.name)
  end
  roles[label] = roles[label]
    or { description = errors.check(description, 'string', 'the description') }
  roles[label].declared_in_lua = roles[label].declared_in_lua or description ~= nil
  agent.default = agent.default or models.get(label)
  return agent.default
end

function models.bind_globals(scope)
  for label, role in next, scope.chain.agent.program.roles do
    local is_free = rawget(scope.env, label) == nil and label ~= 'prose' and label ~= 'argv'
    if role.declared or role.declared_in_lua and is_free then
      rawset(scope.env, label, models.get(label))
    end
  end
end

-- A copy of the choice for a round, which the caller may adjust.
function models.choose(handle)
  local agent = scheduler.task.chain.agent
  if type(handle) == 'string' then handle = models.get(handle) end
  handle = handle or scheduler.task.scope.model or agent.default
  if handle and not choices[handle] then errors.misuse('expected a handle from models.get') end
  local choice = tables.copy(choices[handle] or {})
  choice.thinking = choice.role and choice.role.thinking
  -- A sub-agent's model stands in for the operator's.
  if agent.model and not (choice.name and (not choice.role or choice.role.bound)) then
    choice.name, choice.role = agent.model, agent.program.roles[agent.model]
  end
  return choice
end

-- `args` says how the round is shown and checked. `list` is sent; `identity` is the list that
-- it stands for, if it is a copy.
function models.round(choice, list, specs, args, identity)
  scheduler.check_can_wait('a model round')
  local task = scheduler.task
  local agent, conversation = task.chain.agent, history.conversation(identity or list)
  args.model, args.role, args.thinking = choice.name, choice.role and true, choice.thinking
  args.temperature, args.max_tokens = choice.temperature, choice.max_tokens
  args.turn, args.conversation = task.turns + 1, conversation.number
  args.speaker, args.workspace = args.speaker or agent.speaker, args.workspace or agent.workspace
  local request, estimate = history.post_round(args, list, specs)
  task.turns = args.turn
  local ok, reply = pcall(scheduler.outcome, request, 'chat')
  if not ok then
    -- An overflow that a compactor may still mend is not yet a failure, and was not shown as one.
    local may_be_mended = args.can_compact and errors.kind(reply) == 'context_exhausted'
    if not may_be_mended then agent.failure = reply end
    error(reply, 0)
  end
  reply.request, agent.has_replied = request.id, agent.has_replied or not reply.calls
  local usage = reply.metrics.usage
  if usage and usage.total_tokens then
    conversation.counted = usage.total_tokens
    conversation.estimated = estimate + #reply.text // 4
  end
  return reply
end

return models
