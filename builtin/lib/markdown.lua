-- The outline of a Markdown document.
local _, library = ...
local text = require 'text'
local markdown = {}

local function is_blank(line) return not line:find('[^ \t]') end

local function is_indented(line) return line:find('^    ') or line:find('^ *\t') end

local function after_frontmatter(lines)
  if text.trim(lines[1] or '') == '---' and (lines[2] or ''):find('^[^ \t]+:') then
    for at = 3, #lines do
      if text.trim(lines[at]) == '---' then return at + 1 end
    end
  end
  return 1
end

local function fence_opened_by(line)
  local ticks, rest = line:match('^ ? ? ?(```+)(.*)')
  return ticks and not rest:find('`') and ticks or line:match('^ ? ? ?(~~~+)')
end

local function closes(fence, line)
  local mark = text.trim(line)
  return not is_indented(line) and #mark >= #fence and not mark:find('[^' .. fence:sub(1, 1) .. ']')
end

local function hash_heading(line)
  local hashes, rest = line:match('^ ? ? ?(#+)(.*)')
  if not hashes or #hashes > 6 or rest:find('^[^ \t]') then return nil end
  local title = ' ' .. text.trim(rest)
  return #hashes, text.trim(title:match('^(.*)[ \t]#+$') or title)
end

local function underline_level(line)
  local mark = not is_indented(line) and text.trim(line) or ''
  return mark ~= '' and (not mark:find('[^=]') and 1 or not mark:find('[^-]') and 2)
end

local function is_rule(line)
  local marks = is_indented(line) and '' or line:gsub('[ \t]', '')
  return #marks >= 3 and (marks:find('^%*+$') or marks:find('^%-+$') or marks:find('^_+$'))
end

-- A list, a quotation, a table or HTML can't be underlined into a heading.
local function starts_other_block(line)
  return line:find('^ *[-*+][ \t]') or line:find('^ *[0-9]+[.)][ \t]') or line:find('^ *[>|<]')
end

-- Each heading, with its first line and the line at which its body starts.
local function headings_in(lines, start)
  local headings, fence, in_comment = {}, nil, false
  local paragraph -- the line at which it began; false inside a block of another kind
  for at = start, #lines do
    local line = lines[at]
    local level, title = hash_heading(line)
    local underlined = underline_level(line)
    if fence then
      if closes(fence, line) then fence = nil end
    elseif in_comment or line:find('^ ? ? ?<!%-%-') then
      in_comment, paragraph = not line:find('-->', 1, true), nil
    elseif level or (underlined and paragraph) then
      headings[#headings + 1] = {
        level = level or underlined, first = level and at or paragraph, body = at + 1,
        title = title or text.trim(table.concat(lines, ' ', paragraph, at - 1)),
      }
      paragraph = nil
    elseif fence_opened_by(line) or is_blank(line) or underlined == 2 or is_rule(line) then
      fence, paragraph = fence_opened_by(line), nil
    elseif starts_other_block(line) then
      paragraph = false
    elseif paragraph == nil and not is_indented(line) then
      paragraph = at
    end
  end
  return headings
end

local function body_of(lines, first, last)
  while first <= last and is_blank(lines[first]) do first = first + 1 end
  while first <= last and is_blank(lines[last]) do last = last - 1 end
  return table.concat(lines, '\n', first, last)
end

---Cuts a document at every heading. Text above the first is a section of level 0.
---@param source string
---@return {title: string, level: integer, path: string[], text: string, first: integer, last: integer}[]
function markdown.sections(source)
  local lines = text.lines(library.check(source, 'string', 'the text of markdown.sections'))
  local start = after_frontmatter(lines)
  local headings, sections, open = headings_in(lines, start), library.array{}, {}
  table.insert(headings, 1, { level = 0, title = '', first = start, body = start })
  for at, heading in ipairs(headings) do
    local last = headings[at + 1] and headings[at + 1].first - 1 or #lines
    local path, body = library.array{}, body_of(lines, heading.body, last)
    for level = heading.level, 6 do open[level] = level == heading.level and heading.title end
    for level = 1, 6 do path[#path + 1] = open[level] or nil end
    if heading.level > 0 or body ~= '' then
      sections[#sections + 1] = {
        title = heading.title, level = heading.level, path = path, text = body,
        first = heading.first, last = last,
      }
    end
  end
  return sections
end

return markdown
