-- Shapes, the short way to write the JSON Schema of an object.
local errors = require 'errors'
local json = require 'json'
local tables = require 'tables'

local shapes = {}

local TYPES = {
  string = true, boolean = true, integer = true, number = true, array = true, object = true,
}

local function schema_of(name, field, closed)
  if type(field) == 'string' then field = { field } end
  local what = ("the shape of '%s'"):format(name)
  local named = tables.copy(tables.contents(errors.check(field, 'table', what)))
  named[1], named[2] = nil, nil
  errors.check_options(named, 'type description optional enum items fields max_length', what,
    '; an object within it is written { fields = { ... } }')
  local kind = field.type or field[1] or field.items and 'array' or field.fields and 'object'
    or type(field.enum) == 'table' and type(field.enum[1]) or 'string'
  if not TYPES[kind] then
    errors.misuse("'%s' has the unknown type '%s'; use string, boolean, integer, number, array "
      .. 'or object', name, kind)
  end
  local schema = field.fields and shapes.schema(field.fields, closed) or {}
  local description, most = field.description or field[2], field.max_length
  schema.type = kind
  schema.description = description and errors.check(description, 'string', 'a description')
  schema.enum = field.enum and json.copy(errors.check(field.enum, 'table', 'enum'))
  schema.items = field.items and schema_of(name, field.items, closed)
  schema[kind == 'array' and 'maxItems' or 'maxLength'] =
    most and errors.check_integer(most, 0, math.maxinteger, 'max_length')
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
