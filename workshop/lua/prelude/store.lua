-- The `store` table. The host checks paths and does the work.
local errors = require 'errors'
local scheduler = require 'scheduler'

local store = {}

local function perform(action, path, args)
  local task = scheduler.task
  args = args or {}
  args.action, args.path = action, errors.check(path, 'string', 'the path of store.' .. action)
  args.store = task.chain.agent.program.store
  if task.scope and task.scope.preparing then return scheduler.look_up('store', args) end
  return scheduler.ask('store', args, 'store')
end

local function text_of(value, what)
  return type(value) == 'number' and tostring(value) or errors.check(value, 'string', what)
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

function store.delete(path) return perform('delete', path) end
function store.exists(path) return perform('exists', path) end
function store.glob(pattern) return perform('glob', pattern) end

return store
