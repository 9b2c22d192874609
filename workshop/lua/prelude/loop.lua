-- The `models` table: infer, chat, and the loop of rounds and tool calls.
local compactors = require 'compactors'
local errors = require 'errors'
local history = require 'history'
local json = require 'json'
local message_of = require('stdlib').message_of
local models = require 'models'
local scheduler = require 'scheduler'
local shapes = require 'shapes'
local tables = require 'tables'
local tool_calls = require 'calls'
local tools = require 'tools'

local api = { get = models.get, use = models.use, default = models.default, usage = models.usage }

local OPTIONS = models.OPTIONS .. ' repairs tools report speaker quiet workspace '
  .. 'before_round before_call after_call max_rounds compactor'
local READS_AT_ONCE = 8
local IS_ANSWERED = { user = true, tool = true } -- the roles to which a model replies

local function reject(reply, problems)
  local message = "the model's reply is not what was asked for: " .. table.concat(problems, '; ')
  local fault = { kind = 'invalid_reply', message = message, problems = problems }
  error(errors.new(fault, reply.request))
end

local function as_recorded(calls)
  local recorded = {}
  for at, call in ipairs(calls) do
    recorded[at] = { id = call.id, name = call.name, arguments = call.arguments }
  end
  return recorded
end

function api.chat(list, options)
  errors.check(list, 'table', 'the list of models.chat')
  options = errors.check_options(options, 'model tools ' .. models.OPTIONS, 'models.chat')
  local specs = tools.specs(tools.only(options.tools or {}))
  local choice = models.choose(options.model, options)
  local reply = models.round(choice, list, specs, { origin = 'chat' })
  if reply.problems then reject(reply, reply.problems) end
  if reply.calls and reply.finish_reason == 'length' then
    errors.raise('internal', "the model's tool calls were cut off; allow more max_tokens")
  end
  return {
    -- A call that is not fit to run says why in its `problem`.
    reply = not reply.calls and reply.text or nil, tool_calls = reply.calls,
    value = json.without_nulls(reply.value),
    finish_reason = reply.finish_reason, model = reply.model, metrics = reply.metrics,
  }
end

-- The shown loop that spoke last. While it runs, what the operator types is for it alone.
local last_speaker

local function take_steering(loop)
  if not scheduler.typed or loop.quiet then return false end
  local other = last_speaker ~= loop and last_speaker
  if other and other.task.state == 'running' then return false end
  local lines = scheduler.look_up('steering', {})
  for _, line in ipairs(lines) do loop.list[#loop.list + 1] = { role = 'user', content = line } end
  return lines[1] ~= nil
end

local WITHDRAWN = '[The user withdrew the message above before you answered. Act only on what '
  .. 'follows, unless it refers to that message.]'

-- Without this, the model would act on both messages, or take half a reply for a whole one. The
-- operator stopped at their own message, at a tool's result, or at a part of the reply.
local function note_stop(list)
  local conversation = history.conversation(list)
  local record = conversation.stopped_at
  conversation.stopped_at = nil
  if record and record.role == 'assistant' then
    if list[#list] ~= record then record.content = record.content .. '\n\n' .. history.STOPPED end
    return
  end
  for at = record and #list - 1 or 0, 1, -1 do
    if list[at] == record and list[at + 1].role == 'user' then
      local mark = record.role == 'tool' and { role = 'assistant', content = history.STOPPED }
      return table.insert(list, at + 1, mark or { role = 'user', content = WITHDRAWN })
    end
  end
end

-- The host's notes go before the operator's message, so that the script gets only what was typed.
local function add_notes(list)
  if not (history.notes[1] and type(list[#list]) == 'table' and list[#list].role == 'user') then
    return
  end
  table.insert(list, #list, { role = 'user', content = table.concat(history.notes, '\n\n') })
  history.notes = {}
end

-- A chat catches whatever ends a loop, so what the operator has not seen is shown here.
local function show_failure(loop, fault)
  local task = scheduler.task
  local is_seen = rawequal(fault, task.chain.agent.failure) or rawequal(fault, loop.tool_fault)
  if is_seen or errors.kind(fault) == 'stopped' or task.scope.jump then return end
  task.chain.agent.failure = fault
  local place = errors.kind(fault) == 'lua' and errors.places(1)[1]
  scheduler.emit('round_failed', {
    message = (place and place .. ': ' or '') .. message_of(errors.caught(fault)),
    round = errors.kind(fault) == 'invalid_reply' and errors.cause(fault) or nil,
    turn = task.turns, model = loop.model, speaker = loop.speaker, shown = not loop.quiet,
  })
end

local function call_before_round(loop)
  -- Counting goes through the whole list, so it is left out for a function that can't be told.
  local tokens = host.takes(loop.before_round, 2) and history.tokens(loop.list)
  loop.facts = loop.facts or models.facts(loop.choice)
  loop.before_round(loop.list, { tokens = tokens, window = loop.facts.context })
end

local function try_round(loop, offered, args)
  local list = loop.list
  if loop.corrections[1] then
    list = table.move(list, 1, #list, 1, {})
    table.move(loop.corrections, 1, #loop.corrections, #list + 1, list)
  end
  args.origin, args.shown, args.speaker = loop.origin, not loop.quiet, loop.speaker
  args.workspace, args.blank_ok = loop.workspace, loop.has_results
  return pcall(models.round, loop.choice, list, tools.specs(offered), args, loop.list)
end

local function is_overflow(ok, reply)
  return not ok and errors.kind(reply) == 'context_exhausted'
end

-- Returns whether the list has become shorter.
local function compact(loop, overflow)
  local list = loop.list
  local conversation, before, count = history.conversation(list), history.estimate(list), #list
  conversation.overflow = overflow
  if overflow.is_truncated then
    conversation.window = { model = overflow.model, tokens = overflow.window }
  end
  loop.compactor(overflow.reason, list)
  conversation.overflow = nil
  return #list < count or history.estimate(list) < before
end

local function round_with_own_compactor(loop, offered)
  local ok, reply = try_round(loop, offered, { can_compact = loop.compactor ~= nil })
  if not (loop.compactor and is_overflow(ok, reply)) then return ok, reply end
  if not compact(loop, reply) then error(reply) end
  return try_round(loop, offered, { can_compact = false })
end

-- With `size`, the host gives an overflow before the window is quite full, or when the server's
-- count shows that it has dropped text.
local function size_of(list, offered)
  local conversation, tokens = history.conversation(list), history.tokens(list)
  local last = conversation.last
  if last and (last.tools ~= #offered or last.records >= #list) then last = nil end
  return { tokens = tokens, window = conversation.window, last = last }
end

-- A stock compactor is called for as long as it makes room. If that was in vain, it is undone.
local function round_with_stock_compactor(loop, offered)
  local list = loop.list
  local is_sized, size = pcall(size_of, list, offered) -- The round reports a fault in the list.
  size = is_sized and size or nil
  local ok, reply = try_round(loop, offered, { can_compact = true, size = size })
  if not is_overflow(ok, reply) then return ok, reply end
  local whole, is_shorter, has_shrunk = table.move(list, 1, #list, 1, {}), true, false
  while is_shorter and is_overflow(ok, reply) do
    ok, is_shorter = pcall(compact, loop, reply)
    if not ok then return false, is_shorter end
    has_shrunk = has_shrunk or is_shorter
    ok, reply = try_round(loop, offered, { can_compact = is_shorter, compacting = true })
  end
  if has_shrunk and (is_overflow(ok, reply) or not ok and reply.refusal == 'message') then
    history.refill(list, whole)
    scheduler.emit('note', { text = 'That did not help, so the conversation is as it was.' })
  end
  return ok, reply
end

local function round(loop, offered)
  local list, is_stock = loop.list, compactors.is_stock(loop.compactor)
  local attempt = is_stock and round_with_stock_compactor or round_with_own_compactor
  local ok, reply = attempt(loop, offered)
  if ok then return reply end
  if errors.kind(reply) == 'stopped' and reply.text and not loop.schema then
    list[#list + 1] = { role = 'assistant', content = reply.text }
    history.conversation(list).stopped_at = list[#list]
  elseif errors.kind(reply) == 'stopped' and not loop.quiet and IS_ANSWERED[list[#list].role] then
    history.conversation(list).stopped_at = list[#list]
  end
  error(reply, 0)
end

-- Starts the calls from `first` on that only read, if there are several, so that they run side by
-- side. Any other call waits for those before it, since it may change what they read.
local function start_reads(loop, offered, calls, first)
  local reads = {}
  for at = first, math.min(#calls, first + READS_AT_ONCE - 1) do
    local tool = tools.named(offered, calls[at].name)
    if calls[at].problem or not (tool and tool.only_reads) then break end
    reads[#reads + 1] = tool
  end
  for offset, tool in ipairs(reads[2] and reads or {}) do
    tool_calls.start(tool, calls[first + offset - 1], loop)
  end
end

-- A refused call gets the reason as its error. The tool stays on offer, and so in the prompt cache.
local function call_before_call(loop, call)
  local refusal = loop.before_call{ name = call.name, arguments = json.copy(call.arguments) }
  if refusal then call.problem = errors.check(refusal, 'string', 'what before_call returns') end
end

local function call_after_call(loop, call, text)
  local changed = loop.after_call({ name = call.name, arguments = json.copy(call.arguments) }, text)
  return changed == nil and text or errors.check(changed, 'string', 'what after_call returns')
end

-- A model that repeats the same calls with the same results is first told so, and then stopped.
local TOLD_AT, STOPPED_AT = 3, 9
local REPEAT_ADVICE = '\n\n[You have made this very call several times, with the same result. Do '
  .. 'something else, or answer now. If you are waiting for something, sleep between calls.]'

-- Takes one round's calls and results. A round that waited is polling, and so no repeat. The round
-- before the last counts too, since a model may also swing between two calls.
local function note_repeats(watch, calls, results, has_waited)
  local parts = {}
  for at, call in ipairs(calls) do
    parts[2 * at - 1] = host.unhindered(json.encode, { call.name, call.arguments })
    parts[2 * at] = results[at].content
  end
  local round = host.unhindered(table.concat, parts)
  local is_repeat = not has_waited and (round == watch.last or round == watch.before_last)
  watch.count, watch.last, watch.before_last = is_repeat and watch.count + 1 or 0, round, watch.last
  if watch.count >= TOLD_AT then
    results[#results].content = results[#results].content .. REPEAT_ADVICE
  end
end

local function check_repeats(watch, name)
  if watch.count < STOPPED_AT then return end
  errors.raise('tool_loop_exhausted',
    ("the model kept calling '%s' with the same result, so the turn was stopped"):format(name))
end

local function run_calls(loop, offered, reply)
  local results, stop, waits, succeeded = {}, nil, loop.task.waits, {}
  local reader = tools.named(offered, 'read')
  loop.can_read = reader and reader.host == 'read' -- A Lua tool's reads may not count as seen.
  for _, call in ipairs(loop.before_call and reply.calls or {}) do
    if not call.problem then call_before_call(loop, call) end
  end
  for at, call in ipairs(reply.calls) do
    local text = 'Not run: the operator stopped the turn.'
    if loop.reported then
      text = 'Not run: the report was already made.'
    elseif call.request or not stop then
      if not call.request then start_reads(loop, offered, reply.calls, at) end
      if stop then scheduler.give_up(call.request, { kind = 'stopped', message = stop.message }) end
      local tool, ok, value = tools.named(offered, call.name), nil, nil
      text, ok, value = tool_calls.run(tool, call, loop)
      succeeded[at] = ok
      if not ok and errors.kind(value) == 'stopped' then
        stop = value
      elseif not ok and not call.problem and tool and tool.errors_propagate then
        loop.tool_fault = value
        error(value, 0)
      end
    end
    results[at] = { role = 'tool', content = text, tool_call_id = call.id }
  end
  note_repeats(loop.repeats, reply.calls, results, loop.task.waits > waits)
  local list = loop.list
  list[#list + 1] = {
    role = 'assistant', content = reply.text, native = reply.native,
    tool_calls = as_recorded(reply.calls),
  }
  table.move(results, 1, #results, #list + 1, list)
  loop.has_results, loop.corrections = true, {}
  for at, call in ipairs(loop.after_call and reply.calls or {}) do
    if succeeded[at] then results[at].content = call_after_call(loop, call, results[at].content) end
  end
  if stop then error(stop) end
  check_repeats(loop.repeats, reply.calls[1].name)
end

-- The rejected reply and the complaint go with the next round, but never into the author's list.
local function ask_again(loop, reply, problems)
  if loop.repairs == 0 then reject(reply, problems) end
  loop.repairs = loop.repairs - 1
  local advice = loop.report_tool and 'Finish by calling it.'
    or not loop.schema and 'Call it through the tool-calling interface, not in your text.'
    or 'Answer again, with only JSON of this schema: ' .. json.encode(loop.schema)
  local complaint = 'Not accepted: ' .. table.concat(problems, '; ') .. '. ' .. advice
  table.insert(loop.corrections, { role = 'assistant', content = reply.text })
  table.insert(loop.corrections, { role = 'user', content = complaint })
end

local function run(loop)
  local rounds = 0
  note_stop(loop.list)
  if not loop.quiet then add_notes(loop.list) end
  local has_past = compactors.begin_turn(loop.list, loop.choice, loop.compactor)
  if has_past and history.has_messages and not loop.quiet then
    loop.compactor = loop.compactor or compactors.api.summarise
  end
  while rounds < loop.max_rounds do
    take_steering(loop)
    if loop.before_round then call_before_round(loop) end
    local offered = loop.tools and tools.current(loop.tools) or tools.in_scope()
    if loop.report_tool then tools.put(offered, loop.report_tool) end
    local reply = round(loop, offered)
    -- Selecting another model counts from the next turn, not from the next round.
    loop.choice.name, loop.model = loop.choice.name or reply.in_place_of or reply.model, reply.model
    if not loop.quiet then last_speaker, history.last_shown = loop, loop.list end
    if reply.calls then
      rounds = rounds + 1
      run_calls(loop, offered, reply)
      if loop.reported then return loop.reported end
    elseif reply.problems or loop.report_tool then
      ask_again(loop, reply, reply.problems or { 'the report tool was not called' })
    else
      table.insert(loop.list, {
        role = 'assistant', content = reply.text, native = reply.native,
        cut_off = reply.finish_reason == 'length' or nil,
      })
      if not loop.quiet then scheduler.task.chain.agent.last_reply = reply.text end
      if not take_steering(loop) then return json.without_nulls(reply.value) end
      rounds, loop.corrections = 0, {}
    end
  end
  errors.raise('tool_loop_exhausted', ('the model was still calling tools after %d round%s; '
    .. 'max_tool_iterations in the frontmatter allows more')
    :format(loop.max_rounds, loop.max_rounds == 1 and '' or 's'))
end

local function new_loop(handle, list, options)
  local loop = tables.copy(errors.check_options(options, OPTIONS, 'models.loop'))
  for name, kind in tables.pairs{
    speaker = 'string', workspace = 'string', before_round = 'function', compactor = 'function',
    before_call = 'function', after_call = 'function',
  } do
    if name == 'workspace' and type(loop[name]) == 'table' then loop[name] = loop[name].path end
    if loop[name] ~= nil then errors.check(loop[name], kind, name) end
  end
  loop.task, loop.choice, loop.corrections = scheduler.task, models.choose(handle, loop), {}
  loop.repeats = { count = 0 }
  loop.list = errors.check(list, 'table', 'the list of models.loop')
  loop.max_rounds = errors.check_integer(
    loop.max_rounds or loop.task.chain.agent.program.max_tool_iterations, 1, 1000, 'max_rounds')
  loop.repairs = errors.check_integer(loop.repairs or 1, 0, 100, 'repairs')
  loop.tools = loop.tools and tools.only(loop.tools)
  if loop.report then
    if loop.expect or loop.schema then
      errors.misuse('models.loop takes report or expect, not both')
    end
    loop.choice.schema = nil
    loop.report_tool = tools.define{
      name = 'report',
      description = 'Hand in your final result. Call this once, when you are done.',
      schema = shapes.schema(loop.report, true),
      run = function(report) loop.reported = report return 'Received.' end,
    }
  end
  loop.origin, loop.schema = 'chat', loop.choice.schema
  return loop
end

function api.loop(handle, list, compactor, options)
  if (list == nil or type(handle) == 'table') and not models.is_handle(handle) then
    handle, list, compactor, options = nil, handle, list, compactor
  end
  if type(compactor) == 'table' then compactor, options = nil, compactor end
  local loop = {}
  local ok, result = pcall(function()
    loop = new_loop(handle, list, options)
    if compactor then loop.compactor = errors.check(compactor, 'function', 'the compactor') end
    return run(loop)
  end)
  if last_speaker == loop then last_speaker = nil end
  if ok then return result end
  if loop.list then compactors.note_failure(loop.list) end
  show_failure(loop, result)
  error(result, 0)
end

-- A reply that must fit a shape may need repairs, which is the work of a loop.
local function infer_value(handle, list, options)
  local loop = new_loop(handle, list, options)
  loop.origin, loop.quiet, loop.tools = 'infer', true, {}
  return run(loop)
end

function api.infer(handle, text, options)
  text = errors.unless_spilled(text)
  if not models.is_handle(handle) and (text == nil or handle and type(text) == 'table') then
    handle, text, options = nil, handle, text
  end
  errors.check(text, 'string', 'the text of models.infer')
  options = tables.copy(errors.check_options(errors.unless_spilled(options),
    models.OPTIONS .. ' repairs system', 'models.infer'))
  local list, choice = { { role = 'user', content = text } }, models.choose(handle, options)
  if options.system ~= nil then
    local system = errors.check(options.system, 'string', 'the system of models.infer')
    table.insert(list, 1, { role = 'system', content = system })
    options.system = nil
  end
  if choice.schema then return infer_value(handle, list, options) end
  local reply = models.round(choice, list, {}, { origin = 'infer' })
  if reply.calls then errors.misuse('the model answered models.infer with a tool call') end
  return reply.text
end

function models.methods.chat(handle, list, options)
  options = tables.copy(errors.check(options or {}, 'table', 'the options of models.chat'))
  options.model = handle
  return api.chat(list, options)
end

models.methods.loop, models.methods.infer = api.loop, api.infer

return api
