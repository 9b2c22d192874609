-- Lua's standard names as scripts get them: nothing in them differs from one process to the next.
local errors = require 'errors'
local json = require 'json'
local tables = require 'tables'

local stdlib = {
  assert = assert, error = error, select = select, type = type, _VERSION = _VERSION,
  math = tables.copy(math), table = tables.copy(table), utf8 = utf8,
}

-- A native function called from here would blame this file for the author's mistake.
local function blaming_caller(ok, ...)
  if ok then return ... end
  local fault, place = ..., errors.places(1)[1]
  if type(fault) == 'string' and place and (fault:find('^bad arg') or fault:find('^invalid')) then
    fault = place .. ': ' .. fault
  end
  error(fault, 0)
end

local function need_table(value, name)
  if type(value) ~= 'table' then
    error(("bad argument #1 to '%s' (table expected, got %s)"):format(name, type(value)), 3)
  end
end

-- A scope's globals keep the library's metatable, which defers to the author's.
local is_globals = setmetatable({}, { __mode = 'k' })
-- Metatables as authors set them, whatever `__metatable` hides.
local metas = setmetatable({}, { __mode = 'k' })

local function metamethod(value, name)
  local meta = metas[value]
  return meta and rawget(meta, name)
end

function stdlib.setmetatable(value, meta)
  need_table(value, 'setmetatable')
  if meta ~= nil and type(meta) ~= 'table' then error('a metatable must be a table or nil', 2) end
  for _, name in ipairs{ '__gc', '__mode' } do
    if meta and rawget(meta, name) ~= nil then
      error(name .. ' is not allowed in a metatable', 2)
    end
  end
  if not is_globals[value] then
    if not pcall(setmetatable, value, meta) then error('cannot change a protected metatable', 2) end
  end
  metas[value] = meta
  return value
end

function stdlib.getmetatable(value)
  if is_globals[value] then return metas[value] end
  return getmetatable(value)
end

-- Lua's own would take text, and loop over nothing.
function stdlib.ipairs(value)
  need_table(value, 'ipairs')
  return ipairs(value)
end

function stdlib.pairs(value)
  need_table(value, 'pairs')
  local custom = metamethod(value, '__pairs')
  if custom then return custom(value) end
  if tables.contents(value) ~= value then return pairs(value) end
  return tables.pairs(value)
end

function stdlib.next(value, after)
  need_table(value, 'next')
  return tables.next(value, after)
end

-- Addresses differ between processes, so tables and functions are numbered as they are shown.
local format = string.format
local numbers, numbered = setmetatable({}, { __mode = 'k' }), 0

-- A value as text, and whether that is its own rather than a number given here.
local function show(value)
  local text = json.shortest(value)
  if type(value) ~= 'table' and type(value) ~= 'function' then return text, true end
  local address = format(': %p', value)
  if text:sub(-#address) ~= address then return text, true end
  if not numbers[value] then
    numbered = numbered + 1
    numbers[value] = numbered
  end
  return text:sub(1, -#address - 1) .. ': #' .. numbers[value], false
end

function stdlib.tostring(value) return (show(value)) end

-- Lua's own would give nil for a result of fanout, which prints as its text.
function stdlib.tonumber(value, base)
  if type(value) == 'table' and tables.contents(value) ~= value then value = tostring(value) end
  if base == nil then return tonumber(value) end
  return blaming_caller(pcall(tonumber, value, base))
end

local MOST_LEVELS_SHOWN = 20

-- A table that is not JSON data, in the manner of JSON. One that comes again is only named.
local function sketch(value, seen, depth)
  if type(value) == 'string' then return json.encode(value) end
  local text, is_own = show(value)
  if is_own or type(value) ~= 'table' or seen[value] or depth > MOST_LEVELS_SHOWN then
    return text
  end
  seen[value] = true
  local parts = {}
  for key, member in tables.pairs(value) do
    parts[#parts + 1] = sketch(key, seen, depth + 1) .. ':' .. sketch(member, seen, depth + 1)
  end
  return '{' .. table.concat(parts, ',') .. '}'
end

-- A value as text for a person or a model. A table shows its contents, as JSON if it can.
local function display(value)
  local text, is_own = show(value)
  if is_own then return text end
  local is_data, data = pcall(json.encode, value)
  return is_data and data or sketch(value, {}, 0)
end

local function message_of(fault)
  local ok, text = pcall(display, fault)
  return ok and text or 'an error with no message'
end

-- The letter of a format's directive number `position`.
local function conversion_at(template, position)
  for letter in tostring(template):gmatch('%%[-+ #%d.]*(.)') do
    if letter ~= '%' then position = position - 1 end
    if position == 0 then return letter end
  end
end

local function format_without_addresses(template, ...)
  local values = table.pack(...)
  for at = 1, values.n do
    local kind = type(values[at])
    if values[at] ~= json.null and (kind == 'table' or kind == 'function')
      or math.type(values[at]) == 'float' and conversion_at(template, at) == 's' then
      values[at] = display(values[at])
    end
  end
  if values.n > 0 and type(template) == 'string' and not template:find('%', 1, true)
    and template:find('{[%w_:.]*}') then
    error("format fills in %s and %d, not braces: write ('%s has %d'):format(name, count)", 2)
  end
  if type(template) == 'string' and template:gsub('%%%%', ''):find('%%[-%d]*p') then
    error("'%p' is not allowed in a format", 2)
  end
  return blaming_caller(pcall(format, template, table.unpack(values, 1, values.n)))
end

function stdlib.table.concat(list, separator, first, last)
  need_table(list, 'concat')
  first, last = first or 1, last or #list
  local parts = {}
  for at = first, last do
    local part = list[at]
    if part == nil then last = at break end
    if type(part) == 'table' or type(part) == 'number' then
      local text, is_own = show(part)
      if is_own then part = text end
    end
    parts[at] = part
  end
  return blaming_caller(pcall(table.concat, parts, separator, first, last))
end

local function less(a, b) return a < b end

-- A merge sort: stable, where the native one orders ties by chance, and `before` may wait.
function stdlib.table.sort(list, before)
  need_table(list, 'sort')
  before = before or less
  local count, width = #list, 1
  local from, to = table.move(list, 1, count, 1, {}), {}
  while width < count do
    for start = 1, count, 2 * width do
      local middle = math.min(start + width, count + 1)
      local stop = math.min(middle + width, count + 1)
      local left, right = start, middle
      for at = start, stop - 1 do
        if left < middle and (right >= stop or not before(from[right], from[left])) then
          to[at], left = from[left], left + 1
        else
          to[at], right = from[right], right + 1
        end
      end
    end
    from, to, width = to, from, width * 2
  end
  table.move(from, 1, count, 1, list)
end

function stdlib.math.randomseed(...)
  -- With no argument Lua would seed from the clock.
  if select('#', ...) == 0 then return math.randomseed(math.random(0)) end
  return blaming_caller(pcall(math.randomseed, ...))
end

local function as_seen(ok, ...)
  if ok then return true, ... end
  return false, errors.caught((...))
end

function stdlib.pcall(...) return as_seen(pcall(...)) end

-- The handler runs after the stack has unwound, where it can wait and be cancelled.
function stdlib.xpcall(body, handler, ...)
  local results = table.pack(stdlib.pcall(body, ...))
  if results[1] then return table.unpack(results, 1, results.n) end
  return false, (select(2, stdlib.pcall(handler, results[2])))
end

-- `string` is also where every string finds its methods.
string.format = format_without_addresses
stdlib.string = tables.copy(string)

return {
  globals = stdlib,
  metamethod = metamethod,
  display = display,
  message_of = message_of,
  adopt_globals = function(env) is_globals[env] = true end,
}
