-- The options that every model call and every handle takes.
local errors = require 'errors'
local json = require 'json'
local shapes = require 'shapes'
local tables = require 'tables'

local options = {}

options.NAMES = 'expect schema temperature top_p seed max_tokens thinking'
-- A round sends these as they are, and a handle shows them as its fields.
options.SETTINGS = { 'temperature', 'top_p', 'seed', 'max_tokens', 'thinking' }

local function up_to(most)
  return function(value, name)
    if not (type(value) == 'number' and value >= 0 and value <= most) then
      errors.misuse('%s must be a number from 0 to %d', name, most)
    end
    return value
  end
end

local CHECKS = {
  temperature = up_to(2),
  top_p = up_to(1),
  seed = function(value, name) return errors.check_integer(value, 0, 1 << 53, name) end,
  max_tokens = function(value, name) return errors.check_integer(value, 1, 0xFFFFFFFF, name) end,
  thinking = function(value, name) return errors.check(value, 'boolean', name) end,
}

-- A copy of `choice` with the options in `given` laid over it. A shape becomes its schema, and
-- `false` in place of either takes away the one that a handle has.
function options.over(choice, given)
  choice = tables.copy(choice)
  for _, name in ipairs(options.SETTINGS) do
    if given[name] ~= nil then choice[name] = CHECKS[name](given[name], name) end
  end
  if given.expect ~= nil or given.schema ~= nil then
    choice.schema = given.expect and shapes.schema(given.expect, true) or json.copy(given.schema)
      or nil
  end
  return choice
end

return options
