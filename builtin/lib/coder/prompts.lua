-- Prompt files and skills as slash commands.
local plan = require 'coder.plan'

local prompts = {}

-- These are the coder's own commands, and words that a user would take for Workshop's.
local TAKEN = ' compact exit init login logout plan restore sandbox save '

-- Quotes hold several words together.
local function words_of(text)
  local words, at = {}, text:find('%S')
  while at do
    local _, last, _, quoted = text:find('^(["\'])(.-)%1', at)
    last = last or select(2, text:find('^%S+', at))
    words[#words + 1] = quoted or text:sub(at, last)
    at = text:find('%S', last + 1)
  end
  return words
end

-- These stand in a template while it is filled, so that nothing typed is taken for its syntax.
local DOLLAR, MENTION, COMMAND = '\1', '\2', '\3'
local LARGEST_FILE = 100 * 1024

-- Hides each $ that is text: in a price such as $2,500, and in a program such as awk '{print $1}'.
local function hide_literals(template)
  local function hide(text) return (text:gsub('%$(%d)', DOLLAR .. '%1')) end
  return (template:gsub('%$%d+[.,]%d', hide):gsub("awk [^'\n]*'[^']*'", hide))
end

-- Pi's ${@:2}, ${@:2:3} and ${1:-default}.
local function pi_expression(text, words)
  local name, default = text:match('^([%w@]+):%-(.*)$')
  if name and (name == '@' or name == 'ARGUMENTS' or tonumber(name)) then
    local value = tonumber(name) and (words[tonumber(name)] or '') or table.concat(words, ' ')
    return value == '' and default or value
  end
  local from, count = text:match('^@:(%d+):?(%d*)$')
  if not from then return end
  from = math.max(tonumber(from), 1)
  return table.concat(words, ' ', from, math.min(#words, from + (tonumber(count) or #words) - 1))
end

-- Puts what was typed in its places, as the tool that `item` was written for does. Text that has
-- no place goes at the end.
function prompts.fill(template, typed, item, kind)
  item = item or {}
  local words, is_claude = words_of(typed), item.dialect == 'claude'
  local is_pi = item.dialect == 'pi' and kind ~= 'skill'
  local named, placed, is_all_placed = {}, {}, false
  for at, name in ipairs(item.arguments or {}) do named[name] = at end
  template = hide_literals(template)
  if is_claude then template = template:gsub('\\%$([%dA])', DOLLAR .. '%1') end
  -- In most skills, $1 belongs to a script or a price.
  local has_numbers = kind ~= 'skill' or item.arguments or is_claude and template:find('%$0%f[%W]')

  local function word(at, otherwise)
    if words[at] then placed[at] = true end
    return words[at] or otherwise
  end

  -- Returns the value of the placeholder that `text` begins with, and the text after it.
  local function expand(text)
    local index, after_index = text:match('^ARGUMENTS%[(%d+)%](.*)')
    if index then return word(tonumber(index) + 1), after_index end
    local braced, after_braces = text:match('^{([^}]*)}(.*)')
    local value = is_pi and braced and pi_expression(braced, words)
    if value then
      is_all_placed = true
      return value, after_braces
    end
    local name, rest = text:match('^(@)(.*)')
    if not name then name, rest = text:match('^([%w_]*)(.*)') end
    if name == 'ARGUMENTS' or is_pi and name == '@' then
      is_all_placed = true
      return is_pi and table.concat(words, ' ') or typed, rest
    elseif named[name] then
      return word(named[name], ''), rest
    elseif has_numbers and name:find('^%d+$') then
      return word(tonumber(name) + (is_claude and 1 or 0), is_pi and '' or nil), rest
    end
  end

  local text = template:gsub('%$([^$]*)', function(after)
    local value, rest = expand(after)
    return value and value .. rest
  end):gsub(DOLLAR, '$')
  local is_placed = is_all_placed or typed == '' or kind ~= 'skill' and next(placed)
  for at = 1, is_placed and 0 or #words do
    if not placed[at] then return text .. '\n\n' .. typed end
  end
  return text
end

-- A file is read and a command is run as the model's would be, with the same approvals.
local function try(tool, arguments)
  local ok, result = pcall(tools.call, tool, arguments, { quiet = tool == 'read' })
  if not ok and (result.kind == 'stopped' or result.denied) then error(result) end
  return ok, result
end

local function output_of(command)
  if plan.is_on and not plan.only_reads(command) then
    return '[Not run in plan mode: ' .. command .. ']'
  end
  local _, output = try('bash', { command = command })
  return (tostring(output):gsub('\n$', ''))
end

-- In Claude Code's files, @path also sends that file, and !`command` stands for its output.
local function fill_for_claude(template, typed, item, kind)
  template = ('\n' .. template):gsub('(%s)!`([^`\n]+)`', '%1' .. COMMAND .. '%2' .. COMMAND)
  template = template:gsub('(%s)@', '%1' .. MENTION):sub(2)
  local text, files, seen = prompts.fill(template, typed, item, kind), {}, {}
  for written in text:gmatch(MENTION .. '(%S+)') do
    local path = written:gsub('[.,;:!?)]+$', '')
    if not seen[path] then
      seen[path] = true
      local ok, content = try('read', { path = path })
      if ok and #content <= LARGEST_FILE then
        files[#files + 1] = ('\n\n<file name="%s">\n%s\n</file>'):format(path, content)
      end
    end
  end
  text = text:gsub(MENTION, '@')
  local parts = {}
  local up_to_command = '(.-)' .. COMMAND .. '(.-)' .. COMMAND
  for before, command in (text .. COMMAND .. COMMAND):gmatch(up_to_command) do
    parts[#parts + 1] = before .. (command ~= '' and output_of(command) or '')
  end
  return table.concat(parts) .. table.concat(files)
end

local added = {}

-- `read(name)` gives the item's text. It is read at each use, so an edit counts at once.
function prompts.add(item, read, kind)
  local name = item.name:gsub('[^%w_-]', '-')
  if not name:find('^%a') or TAKEN:find(' ' .. name:lower() .. ' ', 1, true) then
    name = 'my-' .. name
  end
  if added[name] then
    local taken = name
    while added[name] do name = (kind or 'my') .. '-' .. name end
    ui.note(('/%s is taken, so the %s %s is /%s'):format(taken, kind or 'prompt', item.name, name))
  end
  added[name] = true
  local fill = item.dialect == 'claude' and fill_for_claude or prompts.fill
  commands.add(name:sub(1, 64), item.description, function(typed)
    commands.send(fill(read(item.name), typed, item, kind))
  end, { fallback = ('my-' .. name):sub(1, 64) }) -- A repository must not take over /undo.
end

return prompts
