-- `store`, `workspace` and `time`: calls that check their arguments and then ask the host.
local calls = require 'calls'
local errors = require 'errors'
local json = require 'json'
local scheduler = require 'scheduler'

local store, time, workspace = {}, {}, {}

-- The clock

function time.now() return scheduler.look_up('now', {}) end

function time.sleep(seconds)
  scheduler.ask('sleep', { seconds = errors.check_seconds(seconds, 'the wait of time.sleep') })
end

-- The store

local CHANGES = { write = true, append = true, str_replace = true, delete = true, update = true }

local function request(action, path, args)
  local task = scheduler.task
  if CHANGES[action] and task.updating and task.updating[path] then
    errors.misuse("the function of store.update('%s') can't change that file itself; "
      .. 'return the new text', path)
  end
  args.action, args.path = action, errors.check(path, 'string', 'the path of store.' .. action)
  args.store = task.chain.agent.program.store
  return args
end

local function perform(action, path, args)
  local task = scheduler.task
  args = request(action, path, args or {})
  if task.scope and task.scope.preparing then return scheduler.look_up('store', args) end
  return scheduler.ask('store', args, 'store')
end

local function text_of(value, what)
  return type(value) == 'number' and json.shortest(value) or errors.check(value, 'string', what)
end

local function line_number(value)
  if value == nil then return nil end
  return errors.check_integer(value, math.mininteger, math.maxinteger, 'a line')
end

for _, action in ipairs{ 'write', 'append' } do
  store[action] = function(path, text)
    return perform(action, path, { text = text_of(text, 'the text of store.' .. action) })
  end
end

for _, action in ipairs{ 'read', 'read_numbered' } do
  store[action] = function(path, first, last)
    return perform(action, path, { first = line_number(first), last = line_number(last) })
  end
end

function store.str_replace(path, old, new)
  old, new = text_of(old, 'the old text'), text_of(new, 'the new text')
  return perform('str_replace', path, { old = old, new = new })
end

-- A function that changed the file itself would be called again for ever, so that is refused.
local function new_text(path, change, text)
  local task = scheduler.task
  local updating = task.updating or {}
  local outer = updating[path]
  task.updating, updating[path] = updating, true
  local _ <close> = setmetatable({}, { __close = function() updating[path] = outer end })
  return change(text)
end

-- No lock is held while `change` runs: the host writes only if the file is still as it was read.
function store.update(path, change)
  errors.check(path, 'string', 'the path of store.update')
  errors.check(change, 'function', 'the second argument of store.update')
  while true do
    local file = perform('read_for_update', path)
    local text = new_text(path, change, file.text)
    if text == nil then return file.text end
    text = text_of(text, 'what the function of store.update returns')
    -- As a look-up it goes ahead of other tasks' reads, which it would otherwise make stale.
    local args = request('update', path, { version = file.version, text = text })
    if scheduler.look_up('store', args) then return text end
  end
end

function store.delete(path) return perform('delete', path) end
function store.exists(path) return perform('exists', path) end
function store.glob(pattern) return perform('glob', pattern) end

-- What the project and the user have set up, and git worktrees

local function look_up(op, args)
  args.workspace = scheduler.task.chain.agent.workspace
  return scheduler.look_up(op, args)
end

function workspace.instructions() return look_up('instructions', {}) end

function workspace.instructions_for(path)
  return look_up('nested_instructions', { path = errors.check(path, 'string', 'the path') })
end

function workspace.setup() return look_up('setup', {}) end

function workspace.environment(options)
  options = errors.check_options(options, 'changes', 'workspace.environment')
  return look_up('environment', { changes = options.changes and true or nil })
end

function workspace.prompt(name)
  return look_up('prompt', { name = errors.check(name, 'string', 'the name of a prompt') })
end

function workspace.skill(name, options)
  options = errors.check_options(errors.unless_spilled(options), 'file offset', 'workspace.skill')
  return look_up('skill', {
    name = errors.check(name, 'string', 'the name of a skill'),
    file = options.file and errors.check(options.file, 'string', 'the file') or nil,
    offset = options.offset and errors.check_integer(options.offset, 0, 1 << 30, 'offset') or nil,
  })
end

function workspace.worktree(name)
  errors.check_name(name, 'the name of a worktree')
  local function git(action, message)
    local args = { action = action, name = name, message = message }
    if action ~= 'diff' then calls.effects = calls.effects + 1 end
    return scheduler.ask('worktree', args, 'tool_call')
  end
  local tree = git('add') -- its path and branch
  function tree.commit(_, message)
    return git('commit', errors.check(message, 'string', 'the message of tree:commit(message)'))
  end
  function tree.diff() return git('diff') end
  return tree
end

return { store = store, time = time, workspace = workspace }
