-- Running one call of a tool, for a model or for `tools.call`.
local chains = require 'chains'
local errors = require 'errors'
local json = require 'json'
local message_of = require('stdlib').message_of
local models = require 'models'
local scheduler = require 'scheduler'
local shapes = require 'shapes'
local tables = require 'tables'
local tools = require 'tools'

local calls = { effects = 0 } -- how many calls of the run so far may have changed something

local call_counts = tables.view_of('tools.calls', {
  __index = function(view, alias)
    local by_id = scheduler.task.chain.agent.host_tools[alias]
    if by_id and by_id.tools and #by_id.tools == 1 then alias = by_id.tools[1].spec.name end
    local count = tables.contents(view)[alias]
    local offered = not count and tools.named(tools.in_scope(), alias)
    return count or offered and (offered.host or offered.wrapped) and 0
      or errors.misuse("tools.calls has no count for '%s', which has not been called", alias)
  end,
})

local function count_attempt(alias, choice)
  local scope = scheduler.task.scope
  if not scope.counts then
    scope.counts, scope.first_tool_model = {}, choice or models.choose()
    rawset(scope.tools_table, 'calls', call_counts(scope.counts))
  end
  scope.counts[alias] = (scope.counts[alias] or 0) + 1
end

-- Calls the author's function for a tool or a command, in which `jump` is refused.
function calls.handle(handler, argument)
  local task = scheduler.task
  local handlers = task.scope.handlers
  local outer = handlers[task]
  handlers[task] = true
  local ok, value = chains.traced(handler, argument)
  handlers[task] = outer
  return ok, value
end

local function request_for(tool, call, context)
  return {
    name = tool.host, arguments = call.arguments, call = call.id,
    repeatable = context.repeatable or nil, raw = context.raw or nil,
    wrapped = call.is_wrapped, can_read = tool.host == 'write' and context.can_read or nil,
    workspace = context.workspace or scheduler.task.chain.agent.workspace,
  }
end

-- A call that a script has made up, which nothing has checked yet.
local function call_of(tool, arguments, id)
  arguments = json.copy(errors.check(arguments or {}, 'table', 'the arguments of tools.call'))
  shapes.mark_arrays(arguments, tool.spec.parameters)
  local call = { id = id, name = tool.spec.name, arguments = arguments }
  if tool.run or id ~= '' then -- The host checks only what does not come under a model's id.
    local schema = tool.spec.parameters
    call.problem = scheduler.look_up('validate', { schema = schema, value = arguments })
  end
  return call
end

local function text_of(value, call)
  if type(value) == 'function' then
    errors.misuse("the tool '%s' returned a function", call.name)
  end
  return value == nil and '' or json.text(value)
end

-- The host's limits on a model's text, with room for the note of a text that it has cut already.
local MOST_LINES, MOST_BYTES = 2000 + 8, 51 * 1024
local MOST_ADDED = 2000 -- bytes around a text that a Lua tool passes on

local function fits(text)
  return #text <= MOST_BYTES and select(2, text:gsub('\n', '')) <= MOST_LINES
end

local function cut(text)
  if fits(text) then return text end
  local part = scheduler.look_up('cut', { text = text })
  if not part.note then return part.kept end
  local tag = 'untrusted_input_' .. scheduler.task.chain.agent.run.nonce .. '>'
  local is_fence_open = select(2, part.kept:gsub(tag, '')) % 2 == 1
  return part.kept:gsub('\n$', '') .. (is_fence_open and '\n</' .. tag or '') .. '\n\n' .. part.note
end

-- Tells the Lua tool that is running, if one is, how a model would have seen the data that it got.
local function note_view(text, shown, is_original)
  local views = scheduler.task.views
  if views then views.text, views.shown, views.is_original = text, shown, is_original end
end

-- Calls a Lua tool's function. If that passes on another tool's text, whole or with a few words
-- around it, then a model sees it as that tool shows it, with its own way of paging.
local function run_function(handler, arguments, call)
  local task, inner = scheduler.task, {}
  local outer = task.views
  task.views = inner
  local ok, value = calls.handle(handler, arguments)
  task.views = outer
  if not ok then error(value, 0) end
  local result = { text = text_of(value, call), is_uncut = true }
  if type(value) == 'table' then
    result.structured = call.id == '' and json.copy(value) or value
  elseif type(value) ~= 'string' then
    result.scalar = value
  end
  local text, given = result.text, inner.text
  local may_hold = given and given ~= '' and #text <= #given + MOST_ADDED
    and (inner.is_original or not fits(text))
  if text == given or may_hold then
    local first, last = text:find(given, 1, true)
    result.shown = first and text:sub(1, first - 1) .. inner.shown .. text:sub(last + 1)
  end
  return result, value
end

-- What a model gets of a result. It is nil for a Lua tool's own text, which may need a cut.
local function view_of(result) return result.shown or not result.is_uncut and result.text or nil end

-- What a script gets in place of a result's text, or nil.
local function data_of(result) return result.structured or result.scalar end

local perform

-- The original runs as part of the same call, so it has the call's workspace, output and diff.
local function perform_wrapper(tool, call, context)
  local task, result = scheduler.task, {}
  local function original(arguments)
    scheduler.check_can_wait('the original of a tool')
    local inner = call_of(tool.wrapped, arguments or call.arguments, call.id)
    inner.is_wrapped = call.id ~= '' or nil
    result = perform(tool.wrapped, inner, context)
    note_view(view_of(result) and result.text, view_of(result), true)
    if result.skipped and call.id == '' then return nil end
    if data_of(result) ~= nil then return data_of(result) end
    return result.text
  end
  local outer = task.wrappers
  task.wrappers = tables.copy(outer or {})
  task.wrappers[tool.run] = true
  local function run(arguments) return tool.run(arguments, original) end
  local ok, own, value = pcall(run_function, run, json.copy(call.arguments), call)
  task.wrappers = outer
  if not ok then error(own, 0) end
  own.diff, own.edition, own.skipped = result.diff, result.edition, result.skipped and value == nil
  -- A table must not take a text out of its fence.
  if tool.untrusted and not (result.structured or context.raw) then own.structured = nil end
  return own
end

function perform(tool, call, context)
  if call.problem then errors.raise('tool', call.problem) end
  if call.request then return scheduler.outcome(call.request, 'tool_call') end
  if tool.host and not (tool.only_reads or tool.claims_no_effects) then
    calls.effects = calls.effects + 1
  end
  if tool.host then return scheduler.ask('tool', request_for(tool, call, context), 'tool_call') end
  if tool.wrapped then return perform_wrapper(tool, call, context) end
  return (run_function(tool.run, json.without_nulls(json.copy(call.arguments)), call))
end

local function emit_for(call, context, kind, fields)
  fields.turn, fields.tool_call_id, fields.alias = scheduler.task.turns, call.id, call.name
  fields.speaker = context.speaker or scheduler.task.chain.agent.speaker
  fields.shown = not context.quiet
  scheduler.emit(kind, fields)
end

local function announce(tool, call, context)
  if tool then count_attempt(call.name, context.choice) end
  emit_for(call, context, 'tool_call_started', { arguments = call.arguments })
end

-- Sets a host tool going, ahead of the `calls.run` that takes its result.
function calls.start(tool, call, context)
  announce(tool, call, context)
  call.request = scheduler.post('tool', request_for(tool, call, context))
end

-- A recorded reply may call a tool that the reloaded file has dropped. Its old result stands.
local function recall(call, emit)
  local result = scheduler.look_up('earlier_result', { name = call.name, call = call.id })
    or { content = ("Error: there is no tool '%s'"):format(call.name), trusted = true, ok = false }
  emit(result.ok and 'tool_call_succeeded' or 'tool_call_failed', {})
  emit('tool_result', result)
  return result.content, result.ok
end

-- Directly after "Error:", a command's ordinary output would read as the error.
local COMMAND_FAILED = 'The command failed. Its output:\n'

-- Runs one call, with its events. Returns the text for a model, then whether the call succeeded,
-- then its result or its error.
-- `tool` is nil for a name that the model made up.
function calls.run(tool, call, context)
  local function emit(kind, fields) emit_for(call, context, kind, fields) end
  if not call.request then announce(tool, call, context) end
  if not tool and not call.problem then return recall(call, emit) end
  local task = scheduler.task
  local outer = task.loop
  if call.id ~= '' then task.loop = context end -- Its rules bind a script that the tool runs.
  local ok, result = pcall(perform, tool, call, context)
  task.loop = outer
  if not ok then result = errors.caught(result) end
  local was_stopped = not ok and errors.kind(result) == 'stopped'
  local is_output = not ok and errors.kind(result) and result.is_output
  local preface = was_stopped and '' or is_output and COMMAND_FAILED or 'Error: '
  local text = ok and (result.shown or result.text) or preface .. message_of(result)
  local is_uncut = ok and not view_of(result) or not ok and not errors.cause(result)
  if is_uncut and call.id ~= '' then text = cut(text) end
  if was_stopped and result.output then text = ('%s\n\n[%s]'):format(result.output, text) end
  local trusted = not (tool and tool.untrusted) or call.problem ~= nil or was_stopped
  if not trusted then text = tools.fence(text) end
  emit(ok and 'tool_call_succeeded' or 'tool_call_failed', {})
  local diff = ok and result.diff or nil
  local denied = not ok and errors.kind(result) and result.denied == true or nil
  local is_part = ok and call.id == '' and result.shown and not fits(result.text)
  local content = is_part and text .. '\n[The script got all of it.]' or text
  emit('tool_result', {
    content = content, trusted = trusted, ok = ok, diff = diff, denied = denied,
  })
  if ok and result.edition and tool.server then
    tools.follow_server(tool.server.name, result.edition)
  end
  return text, ok, result
end

function calls.for_script(wanted, arguments, options)
  scheduler.check_can_wait('tools.call')
  local tool = tools.resolve_one(wanted, 'unbound_tool', 'call')
  local shown, ok, result = calls.run(tool, call_of(tool, arguments, ''), options)
  if not ok then error(result, 0) end
  if result.skipped then return nil end
  if data_of(result) ~= nil then return data_of(result) end
  local text = tool.untrusted and not options.raw and tools.fence(result.text) or result.text
  -- A model that is passed raw data must not get the fence that the event has.
  note_view(view_of(result) and text, options.raw and view_of(result) or shown)
  return text
end

function tools.api.call(wanted, arguments, options)
  options = errors.check_options(options, 'quiet raw repeatable', 'tools.call')
  return calls.for_script(wanted, arguments, {
    quiet = options.quiet, raw = options.raw and true, repeatable = options.repeatable and true,
  })
end

return calls
