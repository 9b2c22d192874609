-- Talking with the person at the other end: input, commands and lines of output.
local chains = require 'chains'
local compactors = require 'compactors'
local errors = require 'errors'
local history = require 'history'
local json = require 'json'
local message_of = require('stdlib').message_of
local scheduler = require 'scheduler'
local show = require('stdlib').display
local tables = require 'tables'
local tool_calls = require 'calls'

local operator = { ui = {}, commands = {} }

local UNAVAILABLE = 'No operator is available to answer, so go on without their input.'
local LOG_BYTES = 8192

local commands, by_fallback = {}, {}

function operator.commands.add(name, description, run, options)
  if type(name) == 'string' then name = name:gsub('^/', '') end
  options = errors.check_options(options, 'mode fallback', 'commands.add')
  commands[errors.check_name(name, 'the name of a command')] = {
    description = errors.check(description, 'string', 'the description'),
    run = errors.check(run, 'function', 'the handler of a command'), scope = scheduler.task.scope,
    is_mode = options.mode,
    fallback = options.fallback and errors.check_name(options.fallback, 'the fallback'),
  }
  if options.fallback then by_fallback[options.fallback] = commands[name] end
  local listed, modes = {}, {}
  for known, command in tables.pairs(commands) do
    listed[#listed + 1] = {
      name = known, description = command.description, fallback = command.fallback,
    }
    if command.is_mode then modes[#modes + 1] = known end
  end
  scheduler.emit('commands', { commands = listed, modes = modes[1] and modes })
end

function operator.commands.send(text)
  if not scheduler.task.is_in_command then errors.misuse('only a command can use commands.send') end
  scheduler.look_up('send', { text = errors.check(text, 'string', 'the text of commands.send') })
end

local function run_command(name, text)
  local task, command = scheduler.task, commands[name] or by_fallback[name]
  if not command then return end -- It was typed before a reload took the command away.
  local scope = task.scope
  task.scope, task.is_in_command = command.scope, true
  local ok, fault = tool_calls.handle(command.run, text)
  task.scope, task.is_in_command = scope, nil
  -- A command such as /compact may have changed the conversation.
  local is_counted, tokens = pcall(history.tokens, history.last_shown)
  if is_counted then scheduler.emit('context', { tokens = tokens }) end
  if ok then return end
  local what = errors.kind(fault) == 'stopped' and 'was stopped' or 'failed: ' .. message_of(fault)
  scheduler.emit('warning', { message = ('/%s %s'):format(name, what) })
end

function operator.user_input(...)
  if select('#', ...) > 0 then
    errors.misuse('user_input takes no arguments; print the question first')
  end
  local agent = scheduler.task.chain.agent
  if agent.is_sub_agent then
    local text = agent.text
    agent.text = nil
    return text or UNAVAILABLE, text ~= nil
  end
  local within_turn = scheduler.task.scope.handlers[scheduler.task] -- a tool or a command asks
  chains.warn_of_failures(scheduler.task.chain) -- A chat's chain may never end.
  if not commands.compact then
    operator.commands.add('compact', 'Summarise the conversation; any words say what to keep',
      compactors.command)
  end
  while true do
    local input = scheduler.ask('input', { within_turn = within_turn }, 'user_input')
    history.has_messages = history.has_messages or input.text ~= nil
    history.notes[#history.notes + 1] = input.note
    if not input.command then return input.text or UNAVAILABLE, input.text ~= nil end
    run_command(input.command, input.argument)
  end
end

function operator.ask()
  local text, available = operator.user_input()
  if not available then scheduler.task.chain.agent.complete() end
  return text
end

setmetatable(operator.ui, {
  __call = function()
    local agent, state = scheduler.task.chain.agent, scheduler.look_up('ui', {})
    state.selected_model = agent.model or state.selected_model
    state.workspace_root = agent.workspace or state.workspace_root
    return state
  end,
})

function operator.ui.ask(question, options)
  options = errors.check_options(errors.unless_spilled(options), 'choices other', 'ui.ask')
  local choices = options.choices
  local args = { text = errors.check(question, 'string', 'the question of ui.ask') }
  if options.other ~= nil then
    args.other = errors.check(options.other, 'boolean', "the option 'other' of ui.ask") or nil
  end
  if choices ~= nil then
    args.choices = {}
    for at, choice in ipairs(errors.check(choices, 'table', 'the choices of ui.ask')) do
      args.choices[at] = errors.check(choice, 'string', 'each choice of ui.ask')
    end
    if not args.choices[1] then
      errors.misuse("the choices of ui.ask are a list: { 'yes', 'no' }")
    end
  end
  return scheduler.ask('question', args, 'user_input')
end

function operator.ui.say(speaker, text)
  errors.check(speaker, 'string', 'the speaker')
  scheduler.emit('say', { speaker = speaker, text = show(text) })
end

function operator.ui.note(text) scheduler.emit('note', { text = show(text) }) end

function operator.ui.status(text)
  history.status = text ~= nil and show(text) or ''
  scheduler.emit('status', { text = history.status })
end

function operator.ui.mode(name)
  name = name ~= nil and errors.check_name(name, 'the name of a mode') or ''
  scheduler.emit('mode', { name = name })
end

function operator.print(...)
  local parts = table.pack(...)
  for at = 1, parts.n do parts[at] = show(parts[at]) end
  scheduler.emit('print', { text = table.concat(parts, '\t') })
end

function operator.log(value)
  local is_data, message = false, nil
  if type(value) == 'table' and not errors.kind(value) then
    is_data, message = pcall(json.encode, value)
  end
  if not is_data then message = show(value) end
  if #message > LOG_BYTES then
    message = message:sub(1, LOG_BYTES):gsub('[\xC2-\xF4][\x80-\xBF]*$', '') .. '…'
  end
  scheduler.emit('lua', { message = message })
end

return operator
