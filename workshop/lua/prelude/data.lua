-- `var`, which holds only JSON data, and `argv`, which the H1 pass alone may change.
local errors = require 'errors'
local json = require 'json'
local tables = require 'tables'

local data = {}

local guarded

local function store_in_var(view, key, value)
  local contents = tables.contents(view)
  if value ~= nil then
    local other = next(contents)
    local fits = type(key) == 'string' and type(other) ~= 'number'
      or type(key) == 'number' and type(other) ~= 'string'
        and math.tointeger(key) and key >= 1 and key <= #contents + 1
    if not fits then
      errors.misuse("var can't take the key %s here: a table's keys are all strings, or 1..n",
        key)
    end
  end
  local ok, copy = pcall(json.copy, value, guarded)
  if not ok then errors.misuse("var can't hold this at '%s': %s", key, errors.caught(copy)) end
  if key ~= nil then contents[key] = copy end
  if type(key) == 'number' then json.array(contents) end
end

guarded = tables.view_of('var', { __newindex = store_in_var })

local function checked_copy(name, value, wrap)
  local ok, copy = pcall(json.copy, value, wrap)
  if not ok then errors.misuse('%s: %s', name, errors.caught(copy)) end
  return copy
end

function data.new_var(from) return checked_copy('var', from or {}, guarded) end

local frozen = tables.view_of('argv, after the H1 pass,')

local is_frozen = setmetatable({}, { __mode = 'k' })

-- Chains share what is frozen already.
function data.freeze(argv)
  if is_frozen[argv] then return argv end
  argv = checked_copy('argv', argv, frozen)
  if type(argv) == 'table' then is_frozen[argv] = true end
  return argv
end

function data.argv_of(program, args)
  if not program.declares_args then return { prose = args } end
  local ok, argv = pcall(json.decode, args)
  if ok and argv ~= json.null then return data.without_nulls(argv) end
end

-- A table of arguments as a script wants it: a field that is null is one that is missing.
function data.without_nulls(value)
  if type(value) ~= 'table' or value == json.null then return value end
  for key, member in next, value do
    if member == json.null and type(key) == 'string' then value[key] = nil end
    data.without_nulls(member)
  end
  return value
end

function data.read_back_var(scope)
  if not rawequal(rawget(scope.env, 'var'), scope.chain.var) then
    errors.misuse('var was replaced; assign to its fields instead, as in var.name = value')
  end
  return scope.chain.var
end

return data
