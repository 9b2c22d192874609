-- Offers the tools of the configured MCP servers, each as soon as it is ready.
local servers = {}

local FIRST_WAIT, LATER_WAIT = 5, 0.05 -- in seconds
local missing, is_first_try = {}, true

-- The servers start in the background, while the user types.
function servers.start() missing = tools.servers() end

-- Only the first turn waits, and not for long. A server that is late joins a later turn.
function servers.offer()
  if not missing[1] then return end
  local deadline, still_missing = is_first_try and time.now() + FIRST_WAIT, {}
  for _, name in ipairs(missing) do
    local wait = deadline and math.max(deadline - time.now(), LATER_WAIT) or LATER_WAIT
    local is_ready, why = tools.ready(name .. '.*', wait)
    if is_ready then
      tools.add(name .. '.*')
    else
      still_missing[#still_missing + 1] = name
      if is_first_try then ui.note(('Going on without the MCP server %s: %s'):format(name, why)) end
    end
  end
  missing, is_first_try = still_missing, false
end

return servers
