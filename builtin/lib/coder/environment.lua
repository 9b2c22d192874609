-- Tells the model the date, the system, git's state and its sandbox, once in the system prompt.
-- A change goes with the user's next message, since a new system prompt would empty the cache.
local plan = require 'coder.plan'

local environment = {}

local SANDBOXED = 'Commands run in a sandbox. They can write only to the workspace and %s, and see '
  .. 'no secrets. These are read-only: %s. To stage or commit, call bash with git=true. '
  .. 'There is no network: to install or download, use network=true. Use outside=true only if '
  .. 'neither will do. Each of the three may ask the user, so give such a command a call of its own.'
local UNCONFINED = 'There is no sandbox. An edit or a command may need approval.'
local AT_FIRST = '\n\nAs things stood at the first message (a later note may replace any of it):\n'
local CHANGED = '%s\n\n[This has changed, and replaces what you were told before: %s]'

local in_prompt, told

local SANDBOX_FACT = 3 -- its place among the facts

-- A plan runs no commands, so news of how to run them waits until plan mode is over.
local function sandbox_fact()
  if plan.is_on and told then return told[SANDBOX_FACT] end
  local walls = ui().sandbox
  return walls and SANDBOXED:format(walls.temporary, table.concat(walls.read_only, ', '))
    or UNCONFINED
end

local function facts_of(now)
  local branch = now.git and (now.git.branch == '' and 'a detached HEAD' or now.git.branch)
  return {
    ("Today's date is %s."):format(now.date),
    ('The system is %s.'):format(now.system),
    sandbox_fact(),
    branch and ('Git is on %s.'):format(branch) or 'This is not a git repository.',
  }
end

local function changes_of(git)
  if not (git and git.changed) then return '' end
  if git.changed == 0 then return ' Nothing was uncommitted when this conversation began.' end
  local rest = git.changed - #git.changes
  return ' Uncommitted when this conversation began:\n' .. table.concat(git.changes, '\n')
    .. (rest > 0 and ('\nand %d more'):format(rest) or '')
end

-- Returns the user's message, with whatever has changed since the model was last told.
function environment.tell(talk, text)
  local now = workspace.environment{ changes = not in_prompt }
  local facts, news = facts_of(now), {}
  if not in_prompt then
    in_prompt, told = facts, facts
    talk[1].content = talk[1].content .. AT_FIRST .. table.concat(facts, '\n')
      .. changes_of(now.git)
  end
  for at, fact in ipairs(facts) do
    if fact ~= told[at] then news[#news + 1] = fact end
  end
  told = facts
  return news[1] and CHANGED:format(text, table.concat(news, ' ')) or text
end

-- The operator can switch the sandbox in mid-turn. Returns a command's result, with that news.
function environment.tell_of_sandbox(result)
  local fact = sandbox_fact()
  if fact == told[SANDBOX_FACT] then return result end
  told = { table.unpack(told) } -- It may be `in_prompt`, which must stay as it is.
  told[SANDBOX_FACT] = fact
  return CHANGED:format(result, fact)
end

-- A summary may have swallowed them, so they are told again.
function environment.forget_changes() told = in_prompt end

return environment
