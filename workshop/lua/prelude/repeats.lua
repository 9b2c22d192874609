-- Notices a model that goes round in circles: the same calls with the same results, round by round.
local errors = require 'errors'
local json = require 'json'

local repeats = {}

local TOLD_AT, STOPPED_AT = 3, 9
local ADVICE = '\n\n[You have made this very call several times, with the same result. Do '
  .. 'something else, or answer now. If you are waiting for something, sleep between calls.]'

function repeats.new() return { count = 0 } end

-- Takes one round's calls and results. A round that waited is polling, and so no repeat. The round
-- before the last counts too, since a model may also swing between two calls.
function repeats.note(watch, calls, results, has_waited)
  local parts = {}
  for at, call in ipairs(calls) do parts[at] = { call.name, call.arguments, results[at].content } end
  local round = host.unhindered(json.encode, parts)
  local is_repeat = not has_waited and (round == watch.last or round == watch.before_last)
  watch.count, watch.last, watch.before_last = is_repeat and watch.count + 1 or 0, round, watch.last
  if watch.count >= TOLD_AT then results[#results].content = results[#results].content .. ADVICE end
end

function repeats.check(watch, name)
  if watch.count < STOPPED_AT then return end
  errors.raise('tool_loop_exhausted',
    ("the model kept calling '%s' with the same result, so the turn was stopped"):format(name))
end

return repeats
