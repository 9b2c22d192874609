-- Tables as spreadsheets save them.
local _, library = ...
local trim = require('text').trim
local csv = {}

local SEPARATORS = { ',', ';', '\t' }
local SAMPLE_BYTES, SAMPLE_ROWS = 65536, 20

local function line_at(source, at)
  local before = source:sub(1, at - 1):gsub('\r\n', '\n')
  return 1 + select(2, before:gsub('[\r\n]', ''))
end

local function fail(source, at, message, ...)
  library.misuse('csv.decode: line %d: ' .. message, line_at(source, at), ...)
end

local function checked_separator(separator, call)
  if type(separator) == 'string' and separator:find('^[,;\t|:]$') then return separator end
  library.misuse("the separator of %s must be ',', ';', '|', ':' or '\\t'", call)
end

local function after_line(source, at)
  return source:match('^[^\r\n]*\r?\n?()', at)
end

-- The separator is the one that the first row has, or of several, the one that all rows agree on.
-- A header with none may be a title, so there the search continues, and the mismatch is reported.
local function find_separator(source, at, has_header)
  local sample, rows = source:sub(at, at + SAMPLE_BYTES), {}
  for row in sample:gsub('"[^"]*"', 'x'):gmatch('[^\r\n]+') do
    local is_title = has_header and not rows[1] and not row:find('[,;\t]')
    if #rows < SAMPLE_ROWS and row:find('[^ ,;\t]') and not is_title then rows[#rows + 1] = row end
  end
  if rows[2] and #sample > SAMPLE_BYTES then rows[#rows] = nil end -- It may be cut short.
  local present, steady = {}, {}
  for _, separator in ipairs(SEPARATORS) do
    local function count(row) return select(2, row:gsub(separator, '')) end
    local wanted, is_steady = count(rows[1] or ''), true
    if wanted > 0 then
      for _, row in ipairs(rows) do is_steady = is_steady and count(row) == wanted end
      present[#present + 1] = separator
      if is_steady then steady[#steady + 1] = separator end
    end
  end
  if #present <= 1 then return present[1] or ',' end
  if #steady == 1 then return steady[1] end
  fail(source, at, "more than one separator fits; say which, as in { separator = ';' }")
end

-- The cell whose opening quote is just before `start`, and the place after its closing one.
local function quoted_cell(source, start)
  local at = start
  repeat
    local quote = source:find('"', at, true)
    if not quote then fail(source, start, 'a quote opens here and never closes') end
    local is_doubled = source:find('^"', quote + 1)
    at = quote + (is_doubled and 2 or 1)
  until not is_doubled
  return source:sub(start, at - 2):gsub('""', '"'), at
end

-- An iterator over the rows that hold anything. It gives each one's cells, and where it starts.
local function rows_of(source, at, separator, trims)
  local plain_cell = '^([^\r\n' .. separator .. ']*)()'
  local function next_cell()
    local cell, rest
    local opened = source:match(trims and '^ *"()' or '^"()', at)
    if opened then
      cell, at = quoted_cell(source, opened)
      rest, at = source:match(plain_cell, at)
      if rest:find('[^ ]') then
        fail(source, at, 'text follows a closing quote; inside a cell, write a quote as ""')
      end
      return cell
    end
    cell, at = source:match(plain_cell, at)
    return trims and trim(cell) or cell
  end
  return function()
    while at <= #source do
      local cells, start, is_empty = {}, at, true
      repeat
        local cell = next_cell()
        cells[#cells + 1], is_empty = cell, is_empty and cell == ''
        at = at + 1
      until source:sub(at - 1, at - 1) ~= separator
      at = after_line(source, at - 1)
      if not is_empty then return cells, start end
    end
  end
end

-- Only the first column may go without a name, as an index often does. Its name is then ''.
local function records(source, next_row)
  local header, header_at = next_row()
  local rows, columns, names, taken = library.array{}, library.array{}, {}, {}
  for position, cell in ipairs(header or {}) do
    local name = trim(cell)
    if taken[name] and name ~= '' then
      fail(source, header_at, "two columns are named '%s'; rename one, or pass header = false",
        name)
    elseif name ~= '' or position == 1 then
      names[position], taken[name], columns[#columns + 1] = name, true, name
    end
  end
  for cells, start in next_row do
    local row = {}
    for _, name in ipairs(columns) do row[name] = '' end
    for position, cell in ipairs(cells) do
      if names[position] then
        row[names[position]] = cell
      elseif cell ~= '' then
        fail(source, start, 'cell %d has no name in the header on line %d; quote a cell that holds '
          .. 'the separator, pass skip = N for N lines above the header, or pass header = false',
          position, line_at(source, header_at))
      end
    end
    rows[#rows + 1] = row
  end
  return rows, columns
end

---Reads rows of text cells, each keyed by the header's names, or a list if `header` is false.
---@param source string
---@param options? {header: boolean?, separator: string?, skip: integer?, trim: boolean?}
---@return table[] rows
---@return string[]? columns
function csv.decode(source, options)
  library.check(source, 'string', 'the text of csv.decode')
  -- It may be the second value of `gsub` or `user_input`.
  if math.type(options) == 'integer' or options == true then options = nil end
  options = library.check_options(options, 'header separator skip trim', 'csv.decode')
  local is_text, bad_byte = utf8.len(source)
  if not is_text then fail(source, bad_byte, 'this is not UTF-8; save the file as CSV UTF-8') end

  local at, has_header = source:match('^\u{FEFF}()') or 1, options.header ~= false
  local declared = source:match('^sep=([,;\t|:])[\r\n]', at) -- as Excel reads it
  if declared then at = after_line(source, at) end
  for _ = 1, library.check_integer(options.skip or 0, 0, 10000, 'skip') do
    at = after_line(source, at)
  end
  local separator = options.separator or declared or find_separator(source, at, has_header)
  local next_row = rows_of(source, at, checked_separator(separator, 'csv.decode'),
    options.trim ~= false)
  if has_header then return records(source, next_row) end
  local rows = library.array{}
  for cells in next_row do rows[#rows + 1] = cells end
  return rows
end

local FORMULA_MARKS = { ['='] = true, ['+'] = true, ['-'] = true, ['@'] = true,
  ['＝'] = true, ['＋'] = true, ['－'] = true, ['＠'] = true }

local function is_formula(cell)
  local is_number = not cell:find('[^-+.0-9eE]') and tonumber(cell)
  return not is_number and FORMULA_MARKS[trim(cell):match(utf8.charpattern)]
end

local function cell_text(value, separator, allows_formulas)
  if value == nil or value == json.null then return '' end
  if type(value) == 'table' or type(value) == 'function' then return nil end
  local cell = library.plain(value)
  if not allows_formulas and is_formula(cell) then cell = "'" .. cell end
  -- Any usual separator is quoted, since a reader may take the file to use another.
  local needs_quotes = cell:find('[",;\t\r\n' .. separator .. ']') or trim(cell) ~= cell
  return needs_quotes and '"' .. cell:gsub('"', '""') .. '"' or cell
end

-- The names that the rows use, in order, and the length of the longest row that is a list.
local function keys_of(rows)
  local names, seen, width = {}, {}, 0
  for number, row in ipairs(rows) do
    for key in pairs(library.check(row, 'table', 'row ' .. number .. ' of csv.encode')) do
      if math.type(key) == 'integer' and key >= 1 then
        width = math.max(width, key)
      elseif not seen[library.check(key, 'string', 'the name of a column')] then
        names[#names + 1], seen[key] = key, true
      end
    end
  end
  if names[1] and width > 0 then
    library.misuse('the rows of csv.encode must be all lists, or all keyed by name')
  end
  table.sort(names)
  return names, width
end

-- The columns as csv.decode gave them, and then any that the script has added.
local function with_added(columns, names)
  local all, is_listed = {}, {}
  for position, name in ipairs(columns) do all[position], is_listed[name] = name, true end
  for _, name in ipairs(names) do
    if not is_listed[name] then all[#all + 1] = name end
  end
  return all
end

---Writes rows that are lists, or keyed by name. A cell that would run as a formula gets a `'`.
---@param rows table[]
---@param options? string[]|{columns: string[]?, header: boolean?, separator: string?, formulas: boolean?, bom: boolean?}
---@return string
function csv.encode(rows, options)
  library.check(rows, 'table', 'the rows of csv.encode')
  if #rows == 0 and next(rows) then library.misuse('csv.encode takes a list of rows') end
  local names, width = keys_of(rows)
  local is_header = type(options) == 'table' and options[1] and not next(options, #options)
  if is_header then options = { columns = with_added(options, names) } end
  options = library.check_options(options, 'columns header separator formulas bom', 'csv.encode')
  local separator = checked_separator(options.separator or ',', 'csv.encode')
  local columns = library.check(options.columns or names, 'table', 'columns')
  local lines = { options.bom and '\u{FEFF}' or '' }

  local function write(row, number, count, keys)
    local cells = {}
    for position = 1, count do
      local key = keys and keys[position] or position
      cells[position] = cell_text(row[key], separator, options.formulas)
        or library.misuse("csv.encode: row %d has a %s at '%s'; make it text, as json.encode does",
          number, type(row[key]), key)
    end
    local line = table.concat(cells, separator)
    lines[#lines + 1] = (line == '' and '""' or line) .. '\n'
  end

  if columns[1] and options.header ~= false then write(columns, 0, #columns) end
  for number, row in ipairs(rows) do
    write(row, number, math.max(width, #columns), width == 0 and columns)
  end
  return table.concat(lines)
end

return csv
