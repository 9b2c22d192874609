-- /plan: turns in which only the tools that read will run, until the user accepts a plan.
local plan = { is_on = false }

local BEGUN = '[Plan mode: you can only look, so edits, MCP tools and commands will be refused%s. '
  .. 'Study the code, ask what is unclear, and propose a plan, with the files to change and how '
  .. 'to check the result.]'
local HISTORY = 'git log, show, diff, blame and status'
local ENDED = '[Plan mode is over, and you may change things again.]'
local ACCEPT, KEEP_PLANNING = 'Yes, carry it out', 'No, keep planning'
local SHORT_ANSWERS = { y = ACCEPT, yes = ACCEPT, n = KEEP_PLANNING, no = KEEP_PLANNING }
local was_on = false -- in the turn before
local has_guard = false -- Without it, the model is not offered the shell at all.

local READS_HISTORY = { log = true, show = true, diff = true, blame = true, status = true }
-- These options write a file or start a program. Git also takes them shortened.
local ACTING = { '--ou', '--ext', '--textc', '--show-s', '--hel' }

local function is_reader(command)
  local is_filter = command:find('^head[ %dn-]*$') or command:find('^tail[ %dn-]*$')
  if is_filter or command:find('^cd [^ ]+$') then
    return true
  end
  for _, option in ipairs(ACTING) do
    if command:find(' ' .. option, 1, true) then return false end
  end
  return READS_HISTORY[command:gsub('^git %-%-no%-pager ', 'git '):match('^git ([^ ]+)')]
end

-- Whether a command line does nothing but read git's history.
function plan.only_reads(line)
  if line:find('[$`\\%c]') then return false end
  -- Within quotes, what is special to the shell is only text.
  line = line:gsub('(["\'])(.-)%1', function(_, text) return (text:gsub('[^%w-]', '_')) end)
  line = line:gsub(' 2>&1%f[ ;|&\0]', ''):gsub('&&', ';')
  if line:find('[^%w _./:=,@%%^~+;|\128-\255-]') then return false end
  for command in line:gmatch('[^;|]+') do
    if not is_reader(command:match('^ *(.-) *$')) then return false end
  end
  return true
end

-- Makes a `before_call`. It refuses a call rather than hide its tool, which would empty the cache.
function plan.guard(reading)
  has_guard = true
  return function(call)
    if not plan.is_on or call.name == 'script' then return end -- A script's calls come here too.
    for _, tool in ipairs(reading) do
      if call.name == (type(tool) == 'table' and tool.name or tool) then return end
    end
    if call.name ~= 'bash' then
      return call.name .. ' does not run in plan mode.\n\n[Go on reading, or propose your plan.]'
    elseif not plan.only_reads(call.arguments.command) then
      return 'That command does not run in plan mode. Only plain ' .. HISTORY .. ' do.'
    end
  end
end

local function switch(is_on)
  plan.is_on = is_on
  ui.mode(is_on and 'plan' or nil)
  ui.note(is_on and 'Plan mode: read-only until you accept a plan' or 'Plan mode is off')
end

-- Alone it switches the mode. With words it switches it on, and sends them.
function plan.command(text)
  switch(text ~= '' or not plan.is_on)
  if text ~= '' then commands.send(text) end
end

-- The user's message, with what the model must know of the mode.
function plan.mark(text)
  local mark = plan.is_on and BEGUN:format(has_guard and ', except ' .. HISTORY or '')
    or was_on and ENDED
  was_on = plan.is_on
  return mark and text .. '\n\n' .. mark or text
end

-- Follows a reply. It returns what the model is told next: to start the work, or what the user
-- says about the plan.
function plan.ask_to_accept()
  if not (plan.is_on and workspace.environment().attended) then return end
  local options = { choices = { ACCEPT, KEEP_PLANNING }, other = true }
  local ok, answer = pcall(ui.ask, 'Accept this plan?', options)
  if not ok then return end
  answer = SHORT_ANSWERS[answer:lower()] or answer
  if answer == KEEP_PLANNING then return end
  if answer ~= ACCEPT then return answer end
  switch(false)
  return 'I accept the plan. Carry it out.'
end

return plan
