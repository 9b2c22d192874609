-- JSON, for scripts and for all that crosses to the host. Keys are written in sorted order.
local errors = require 'errors'
local tables = require 'tables'

local json = {}
local find, gsub, match, sub = string.find, string.gsub, string.match, string.sub
local concat, sort, contents, type = table.concat, table.sort, tables.contents, type

local format, math_type = string.format, math.type

local MAX_DEPTH = 128

-- `tostring`, with the fewest digits that read back. Lua's own tries 15 of them, and then 17.
local function shortest(value)
  local text = tostring(value)
  if #text < 18 or math_type(value) ~= 'float' then return text end
  local shorter = format('%.16g', value)
  return #shorter < #text and find(shorter, '[.e]') and tonumber(shorter) == value and shorter
    or text
end
json.shortest = shortest

local function refuse_null(action)
  errors.misuse('attempt to %s json.null; `if`, `while` and `or` take it as true, so test for it '
    .. 'with `value ~= json.null`', action)
end

local null = tables.view_of('json.null', {
  __name = 'json.null', -- Lua's own errors then use this name.
  __tostring = function() return 'null' end,
  __concat = function() refuse_null('concatenate') end,
  __pairs = function() refuse_null('loop over') end,
  __len = function() refuse_null('get the length of') end,
  -- To the library, a null in a schema or in a server's answer is an empty table.
  __index = function()
    if not errors.is_library((host.frame(2))) then refuse_null('index') end
  end,
}){}
json.null, errors.null = null, null

-- Only the mark tells an empty array from an empty object.
local arrays = setmetatable({}, { __mode = 'k' })

function json.array(list)
  arrays[list] = true
  return list
end

-- The sorted keys of an object; nil for an array.
local function keys_of(value)
  local keys, strings, others = {}, 0, 0
  for key in next, value do
    if type(key) == 'string' then
      strings = strings + 1
      keys[strings] = key
    else
      others = others + 1
    end
  end
  if others == 0 then
    if strings == 0 and arrays[value] then return nil end
    sort(keys)
    return keys
  end
  for at = 1, others do
    if strings > 0 or rawget(value, at) == nil then
      errors.misuse('a table is JSON data only if its keys are all strings, or 1..n with no gap')
    end
  end
end

-- `json.array` as scripts get it.
function json.checked_array(list)
  if list == nil then return json.array{} end
  local members = contents(errors.check(list, 'table', 'the list of json.array'))
  if (keys_of(members) or {})[1] then
    errors.misuse('json.array takes a list, and this table has named keys')
  end
  json.array(members)
  return list
end

local function check(value, depth)
  local kind = type(value)
  if kind == 'number' and value - value ~= 0 then
    errors.misuse('an infinite or undefined number is not JSON data')
  elseif kind == 'function' then
    errors.misuse('a function is not JSON data')
  elseif depth > MAX_DEPTH then
    errors.misuse('a table that holds itself, or is over %d deep, is not JSON data', MAX_DEPTH)
  end
end

-- A checked deep copy. `wrap`, if given, stands in for each copied table.
function json.copy(value, wrap, depth)
  depth = depth or 0
  check(value, depth)
  if type(value) ~= 'table' or value == null then return value end
  value = contents(value)
  local copy = keys_of(value) and {} or json.array{}
  for key, member in next, value do copy[key] = json.copy(member, wrap, depth + 1) end
  return wrap and wrap(copy) or copy
end

local ESCAPES = { ['"'] = '\\"', ['\\'] = '\\\\', ['\n'] = '\\n', ['\r'] = '\\r', ['\t'] = '\\t' }
for code = 0, 31 do
  ESCAPES[string.char(code)] = ESCAPES[string.char(code)] or ('\\u%04x'):format(code)
end

local ESCAPED = '[\0-\31"\\]'

-- The same few keys come in every request, so each is quoted once.
local label_count = 0
local labels = setmetatable({}, {
  __index = function(labels, key)
    local label = '"' .. gsub(key, ESCAPED, ESCAPES) .. '":'
    if label_count < 300 and #key < 30 then labels[key], label_count = label, label_count + 1 end
    return label
  end,
})

-- Puts a value's pieces into `out` after `size`, so that a long string is not copied again at
-- each level. Returns the new size.
local function write(out, size, value, depth)
  local kind = type(value)
  if kind == 'string' then
    out[size + 1], out[size + 2], out[size + 3] = '"', gsub(value, ESCAPED, ESCAPES), '"'
    return size + 3
  end
  check(value, depth)
  if kind ~= 'table' or value == null then
    out[size + 1] = value == nil and 'null' or shortest(value)
    return size + 1
  end
  value = contents(value)
  local keys, start = keys_of(value), size + 1
  local count = keys and #keys or 0
  for at = 1, count do
    out[size + 1], out[size + 2] = ',', labels[keys[at]]
    size = write(out, size + 2, rawget(value, keys[at]), depth + 1)
  end
  while not keys and rawget(value, count + 1) ~= nil do
    out[size + 1], count = ',', count + 1
    size = write(out, size + 1, rawget(value, count), depth + 1)
  end
  out[start], size = keys and '{' or '[', count == 0 and start or size
  out[size + 1] = keys and '}' or ']'
  return size + 1
end

function json.encode(value)
  local out = {}
  write(out, 0, value, 0)
  return concat(out)
end

local function refuse(wanted, at)
  errors.misuse('invalid JSON: expected %s at byte %d', wanted, at)
end

local UNESCAPES = {
  ['"'] = '"', ['\\'] = '\\', ['/'] = '/', b = '\b', f = '\f', n = '\n', r = '\r', t = '\t',
}

-- `at` is just past the backslash.
local function read_escape(text, at)
  local simple = UNESCAPES[sub(text, at, at)]
  if simple then return simple, at + 1 end
  local code = tonumber(match(text, '^u(%x%x%x%x)', at) or refuse('an escape', at), 16)
  if code < 0xD800 or code > 0xDFFF then return utf8.char(code), at + 5 end
  local low = code < 0xDC00 and match(text, '^\\u([dD][c-fC-F]%x%x)', at + 5)
  if not low then return '\u{FFFD}', at + 5 end
  return utf8.char(0x10000 + (code - 0xD800) * 0x400 + tonumber(low, 16) - 0xDC00), at + 11
end

local PLAIN = '^([^"\\]*)(.?)()'

-- `at` is just past the opening quote.
local function read_string(text, at)
  local plain, stop, after = match(text, PLAIN, at)
  if stop == '"' then return plain, after end
  -- Joined in batches, since a table slot for each escape would outweigh the text many times.
  local batches, parts = {}, { plain }
  while stop ~= '"' do
    if stop == '' then refuse('a closing quote', after) end
    if #parts > 4096 then batches[#batches + 1], parts = concat(parts), {} end
    parts[#parts + 1], at = read_escape(text, after)
    parts[#parts + 1], stop, after = match(text, PLAIN, at)
  end
  batches[#batches + 1] = concat(parts)
  return concat(batches), after
end

local function read_key(text, at)
  local key, after = match(text, '^"([^"\\]*)":()', at)
  if key then return key, after end
  key, at = read_string(text, match(text, '^[ \n\r\t]*"()', at) or refuse('a key', at))
  return key, match(text, '^[ \n\r\t]*:()', at) or refuse("':'", at)
end

local function read_number(text, at)
  local after = match(text, '^-?0()', at) or match(text, '^-?%d+()', at) or refuse('a value', at)
  after = match(text, '^%.%d+()', after) or after
  after = match(text, '^[eE][-+]?%d+()', after) or after
  local written = sub(text, at, after - 1)
  local number = tonumber(written)
  -- Past 64 bits a whole number becomes a float, whose 15 sure digits would change a long id.
  if #written > 18 and math_type(number) == 'float' then
    if match(written, '^-?%d+$') and find(written, '[1-9]', number < 0 and 17 or 16) then
      return written, after
    end
  end
  if number - number ~= 0 then refuse('a smaller number', at) end
  return number, after
end

local TOKEN = '^[ \n\r\t]*(.?)()'
local WORDS = { t = { 'true', true }, f = { 'false', false }, n = { 'null', null } }

local function read(text, at, depth)
  local token, after = match(text, TOKEN, at)
  if token == '"' then return read_string(text, after) end
  if token ~= '{' and token ~= '[' then
    local word, start = WORDS[token], after - #token
    if not word then return read_number(text, start) end
    if sub(text, start, start + #word[1] - 1) ~= word[1] then refuse('a value', start) end
    return word[2], start + #word[1]
  end
  if depth > MAX_DEPTH then refuse('less nesting', at) end
  local is_object = token == '{'
  local result, closer = is_object and {} or json.array{}, is_object and '}' or ']'
  token, at = match(text, TOKEN, after)
  if token == closer then return result, at end
  at = after
  repeat
    local key = #result + 1
    if is_object then key, at = read_key(text, at) end
    result[key], after = read(text, at, depth + 1)
    token, at = match(text, TOKEN, after)
  until token ~= ','
  if token ~= closer then refuse("',' or '" .. closer .. "'", after) end
  return result, at
end

function json.decode(text)
  local value, at = read(errors.check(text, 'string', 'the text of json.decode'), 1, 0)
  if find(text, '[^ \n\r\t]', at) then refuse('the end', at) end
  return value
end

-- A table of arguments as a script wants it: a field that is null is one that is missing.
function json.without_nulls(value)
  if type(value) ~= 'table' or value == null then return value end
  for key, member in next, value do
    if member == null and type(key) == 'string' then value[key] = nil end
    json.without_nulls(member)
  end
  return value
end

-- A scalar as plain text: 3.0 is 3, and no number has an exponent.
function json.plain(value)
  if math.type(value) ~= 'float' then return tostring(value) end
  if value ~= value then return 'nan' end
  local text = shortest(value)
  local sign, first, rest, exponent = match(text, '^(-?)(%d)%.?(%d*)e(.+)$')
  if not sign then return (gsub(text, '%.0$', '')) end
  local digits, point = first .. rest, tonumber(exponent) + 1
  if point <= 0 then return sign .. '0.' .. ('0'):rep(-point) .. digits end
  if point >= #digits then return sign .. digits .. ('0'):rep(point - #digits) end
  return sign .. sub(digits, 1, point) .. '.' .. sub(digits, point + 1)
end

-- Any data as text: scalars plainly, tables as JSON.
function json.text(value)
  return type(value) == 'table' and json.encode(value) or json.plain(value)
end

json.api = { encode = json.encode, decode = json.decode, null = null, array = json.checked_array }

return json
