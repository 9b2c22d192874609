-- Prompt files and skills as slash commands.
local prompts = {}

-- An agent's command hides the terminal's, and a file in a repository must not take over /undo.
local TAKEN = ' afk agent attach clear compact copy diff exit export fork help init login logout '
  .. 'mcp model name new open permissions plan quit reload restore resume retry runs sandbox '
  .. 'switch undo unrestore '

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

-- $ARGUMENTS is all that was typed, and $1 its first word. Text that has no place goes at the end.
function prompts.fill(template, typed)
  local words, is_placed = words_of(typed), false
  local text = template:gsub('%$(%w+)', function(name)
    local value = name == 'ARGUMENTS' and typed or name:find('^[1-9]$') and words[tonumber(name)]
    is_placed = is_placed or value
    return value
  end)
  return (is_placed or typed == '') and text or text .. '\n\n' .. typed
end

-- `read(name)` gives the item's text. It is read at each use, so an edit counts at once.
function prompts.add(item, read)
  local name = item.name:gsub('[^%w_-]', '-')
  if not name:find('^%a') or TAKEN:find(' ' .. name:lower() .. ' ', 1, true) then
    name = 'my-' .. name
  end
  commands.add(name:sub(1, 64), item.description, function(typed)
    commands.send(prompts.fill(read(item.name), typed))
  end)
end

return prompts
