-- Shapes, the short way to write the JSON Schema of an object.
local errors = require 'errors'
local json = require 'json'
local tables = require 'tables'

local shapes = {}

local TYPES = {
  string = true, boolean = true, integer = true, number = true, array = true, object = true,
}

local FIELD = 'type description optional enum items fields min max min_length max_length'

local function add_bounds(schema, name, field)
  local is_number = schema.type == 'number' or schema.type == 'integer'
  for _, key in ipairs{ 'min', 'max' } do
    local bound = field[key]
    if bound and not is_number then
      errors.misuse("'%s' is no number, so it takes %s_length in place of %s", name, key, key)
    elseif bound and not (type(bound) == 'number' and bound > -math.huge and bound < math.huge) then
      errors.misuse("the %s of '%s' must be a number", key, name)
    end
  end
  local function length(key)
    return field[key] and errors.check_integer(field[key], 0, math.maxinteger, key)
  end
  local least, most = length('min_length'), length('max_length')
  local is_empty = field.min and field.max and field.min > field.max
  if is_empty or least and most and least > most then
    errors.misuse("no value fits '%s', whose lower bound is above its upper one", name)
  end
  local unit = schema.type == 'array' and 'Items' or 'Length'
  schema['min' .. unit], schema['max' .. unit] = least, most
  schema.minimum, schema.maximum = field.min or nil, field.max or nil
end

local function schema_of(name, field, closed)
  if type(field) == 'string' then field = { field } end
  local what = ("the shape of '%s'"):format(name)
  local named = tables.copy(tables.contents(errors.check(field, 'table', what)))
  named[1], named[2] = nil, nil
  errors.check_options(named, FIELD, what, '; an object within it is written { fields = { ... } }')
  local kind = field.type or field[1] or field.items and 'array' or field.fields and 'object'
    or type(field.enum) == 'table' and type(field.enum[1])
    or (field.min or field.max) and 'number' or 'string'
  if not TYPES[kind] then
    errors.misuse("'%s' has the unknown type '%s'; use string, boolean, integer, number, array "
      .. 'or object', name, kind)
  end
  local schema = field.fields and shapes.schema(field.fields, closed) or {}
  local description = field.description or field[2]
  schema.type = kind
  schema.description = description and errors.check(description, 'string', 'a description')
  schema.enum = field.enum and json.copy(errors.check(field.enum, 'table', 'enum'))
  schema.items = field.items and schema_of(name, field.items, closed)
  add_bounds(schema, name, field)
  return schema, field.optional
end

-- A closed schema refuses fields that the shape does not name.
function shapes.schema(shape, closed)
  local schema = { type = 'object', properties = {}, required = json.array{} }
  if closed then schema.additionalProperties = false end
  for name, field in tables.pairs(errors.check(shape, 'table', 'a shape')) do
    errors.check(name, 'string', "a name in a shape such as { text = 'string' }")
    local optional
    schema.properties[name], optional = schema_of(name, field, closed)
    if not optional then table.insert(schema.required, name) end
  end
  return schema
end

-- In Lua `{}` is both an array and an object: this makes it an array where `schema` wants one.
function shapes.mark_arrays(value, schema)
  if type(value) ~= 'table' or type(schema) ~= 'table' then return end
  local kinds = type(schema.type) == 'table' and schema.type or { schema.type }
  for _, kind in ipairs(kinds) do
    if kind == 'array' then json.array(value) end
  end
  for _, choice in ipairs(type(schema.anyOf) == 'table' and schema.anyOf or {}) do
    shapes.mark_arrays(value, choice)
  end
  local properties = type(schema.properties) == 'table' and schema.properties or {}
  for key, member in next, value do shapes.mark_arrays(member, properties[key] or schema.items) end
end

return shapes
