-- Offers the tools of the configured MCP servers, and the tool `script`, which reaches them all.
local script = require 'script'

local servers = {}

local WAIT, SHORTEST_WAIT = 5, 0.05 -- in seconds
local MOST_DIRECT = 20 -- MCP tools; the catalogues that don't fit are only listed
local missing, is_first_turn = {}, true

-- The servers start in the background, while the user types.
function servers.start() missing = tools.servers() end

-- The patterns of the servers that have become ready. Only the first turn waits, and not for long.
local function take_ready()
  local deadline = is_first_turn and missing[1] and time.now() + WAIT
  local ready, late = {}, {}
  for _, name in ipairs(missing) do
    local wait = deadline and math.max(deadline - time.now(), SHORTEST_WAIT) or SHORTEST_WAIT
    local is_ready, why = tools.ready(name .. '.*', wait)
    if is_ready then ready[#ready + 1] = name .. '.*' else late[#late + 1] = name end
    if is_first_turn and not is_ready then
      ui.note(('Continuing without the MCP server %s: %s'):format(name, why))
    end
  end
  missing, is_first_turn = late, false
  return ready
end

local function offer_with_scripts(core)
  local reached, listed, sizes, room = { table.unpack(core) }, {}, {}, MOST_DIRECT
  for _, name in ipairs(missing) do reached[#reached + 1] = name .. '.*' end
  local ready = take_ready()
  for _, pattern in ipairs(ready) do sizes[pattern] = #tools.describe(pattern) end
  table.sort(ready, function(a, b) return sizes[a] < sizes[b] end)
  for _, pattern in ipairs(ready) do
    room = room - sizes[pattern]
    if room >= 0 then tools.add(pattern) else listed[#listed + 1] = pattern end
  end
  tools.add(script.tool{ tools = reached, list = listed, models = true })
  -- A script reaches a late server, and a new list of tools would empty the prompt cache.
  missing = {}
end

-- `core` names the other tools that a script may call. Without it there are no scripts, and a
-- server that is late joins a later turn.
function servers.offer(core)
  if core and is_first_turn then return offer_with_scripts(core) end
  tools.add(take_ready())
end

return servers
