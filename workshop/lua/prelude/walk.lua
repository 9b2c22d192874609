-- The walk through an agent's sections: blocks, fall-through, jump and call.
local chains = require 'chains'
local errors = require 'errors'
local json = require 'json'
local models = require 'models'
local scheduler = require 'scheduler'
local scopes = require 'scope'
local tables = require 'tables'
local tools = require 'tools'

local walk = {}

local JUMP = errors.new{ kind = 'lua', message = 'the block is ending in a jump' }

local function heading(section) return ('#'):rep(section.level) .. ' ' .. section.name end

function walk.find(target, from)
  from = from or scheduler.task.scope.section
  local hashes, name = errors.check(target, 'string', 'a target'):match('^%s*(#+)%s+(.*%S)')
  local visible = {}
  for _, sections in ipairs{ from.parent and from.parent.children or {}, from.children } do
    for _, section in ipairs(sections) do
      if section ~= from then
        if section.name == name and section.level == #hashes then return section end
        visible[#visible + 1] = "'" .. heading(section) .. "'"
      end
    end
  end
  errors.misuse("section '%s' not found; from '%s' you can reach %s", target, from.name,
    visible[1] and table.concat(visible, ', ') or 'no other section')
end

-- For a fault that is noticed after the author's code has returned.
local function blame(scope, block, fault)
  local place = scope.jumped_at or scope.chain.agent.program.file .. ':' .. block.line
  local trace = scheduler.task.trace
  if not (trace and rawequal(trace.fault, fault) and trace.places[1]) then
    scheduler.task.trace = { fault = fault, places = { place } }
  end
  error(fault, 0)
end

-- Returns a copy of what the block returned. Only nil lets the chain continue, and false does not.
local function run_block(scope, block)
  local code = errors.NO_TAIL_CALL .. ('\n'):rep(block.line - 1) .. block.code
  local chunk = assert(host.load(code, '@' .. scope.chain.agent.program.file, scope.env))
  scope.block, scope.prose = block, nil
  local ok, value = chains.traced(chunk)
  if scope.jump then return nil end
  if not ok then blame(scope, block, errors.caught(value)) end
  if value == nil then return nil end
  scheduler.task.returned_at = scope.chain.agent.program.file .. ':' .. block.line
  if type(value) ~= 'table' and type(value) ~= 'function' then return value end
  local is_data, copy = pcall(json.copy, value)
  if is_data then return copy end
  local message = ('cannot return a %s as a result; %s'):format(type(value), errors.caught(copy))
  blame(scope, block, errors.new{ kind = 'lua', message = message })
end

local function run_blocks(scope, section)
  for _, block in ipairs(section.blocks) do
    local result = run_block(scope, block)
    if result ~= nil or scope.jump then return result end
  end
end

local function leave(scope)
  scopes.read_back_var(scope)
  scope.chain.argv = scopes.freeze(scope.chain.argv)
  return scope.jump and walk.find(scope.jump, scope.section)
end

-- Returns the section's result, or else the section that it jumps to.
local function enter(chain, section, item, index)
  local task, program = scheduler.task, chain.agent.program
  local scope = scopes.new(chain, section, item, index)
  task.scope, task.section = scope, section.name
  if section.level > 1 then scheduler.emit('section_started') end
  if program.shared then
    scope.preparing = 'the shared block'
    run_block(scope, program.shared)
    scope.preparing = false
  end
  tools.bind_globals(scope)
  models.bind_globals(scope)
  local result = run_blocks(scope, section)
  chain.value = result
  local ok, target = pcall(leave, scope)
  if not ok then blame(scope, scope.block, target) end
  if section.level > 1 then scheduler.emit('section_finished') end
  return result, target
end

local function walk_from(chain, section, item, index)
  while section do
    local result, target = enter(chain, section, item, index)
    item, index = nil, nil
    if target and target.parent == section then result, target = walk_from(chain, target), nil end
    if result ~= nil then return result end
    section = target or section.following
  end
end

-- A chain for a call, a task or an arm. Returns it and the function that runs it.
function walk.branch(section, input, item, index)
  local scope = scheduler.task.scope
  local var = scopes.new_var(scopes.read_back_var(scope))
  local argv = scope.chain.argv
  if input ~= nil then
    argv = scopes.argv_of(scope.chain.agent.program, errors.check(input, 'string', 'the input'))
  end
  local chain = chains.child()
  chain.var, chain.args, chain.argv = var, input or scope.chain.args, scopes.freeze(argv)
  return chain, function()
    local result = walk_from(chain, section, item, index)
    return result == nil and '' or result
  end
end

local function link(section)
  for at, child in ipairs(section.children) do
    child.parent, child.following = section, section.children[at + 1]
    link(child)
  end
end

-- The H1 pass and then the H2 sections.
function walk.agent(chain)
  local program = chain.agent.program
  link(program.root)
  chain.var, chain.args = scopes.new_var(), program.args
  chain.argv = scopes.argv_of(program, program.args)
  local result, target
  if program.root.blocks[1] then result, target = enter(chain, program.root) end
  chain.entries, chain.argv = 1, scopes.freeze(chain.argv)
  if result ~= nil then return result end
  return walk_from(chain, target or program.root.children[1])
end

function walk.jump(target)
  local task = scheduler.task
  errors.check(target, 'string', 'the target of jump')
  if task.scope.preparing or task.scope.handlers[task] or task.chain ~= task.scope.chain then
    errors.misuse("jump can't be used while the shared block loads, nor in a tool, a command or "
      .. 'a function task; return a value and jump from the block')
  end
  task.scope.jump, task.scope.jumped_at = target, errors.places(1)[1]
  error(JUMP)
end

function walk.call(target, input)
  scheduler.check_can_wait('call')
  local task = scheduler.task
  local chain, body = walk.branch(walk.find(target), input)
  scheduler.wake(task)
  scheduler.park('call')
  return chains.run(chain, body)
end

function walk.list_from_section(target)
  local section = walk.find(target)
  if not section.items then
    errors.misuse("'%s' is not a list section, which has only lines such as '- item'", target)
  end
  return json.array(tables.copy(section.items))
end

function walk.template() return scheduler.task.scope.block.prose end

function walk.require(target)
  local scope = scheduler.task.scope
  local block, prose = scope.block, scope.prose
  local ok, result = pcall(run_blocks, scope, walk.find(target))
  scope.block, scope.prose = block, prose
  if not ok then error(result, 0) end
  if scope.jump then error(JUMP) end
  return result
end

return walk
