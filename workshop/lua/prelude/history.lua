-- Message lists, and how a round tells the host of one without repeating what it has told before.
--
-- Each record is sent once and numbered, with the number of the record that then came `after`.
-- A list is a few spans {last, count}: `count` records, found by going back from `last`.
local errors = require 'errors'
local json = require 'json'
local scheduler = require 'scheduler'
local tables = require 'tables'

local history = {
  last_shown = nil, -- the list whose size front ends show
  has_messages = false, -- whether the run has had a message from the operator
  notes = {}, -- what the host sent with those messages, and no model has been told yet
  status = '', -- the script's own status line, which a compaction puts back
  STOPPED = '[The user stopped this reply here.]',
}

local methods = {}
local List = { __index = methods }

function methods.append(list, record)
  errors.check(list, 'table', 'the list (write list:user(text), with a colon)')[#list + 1] = record
  return list
end

function methods.system(list, content)
  return methods.append(list, { role = 'system', content = content })
end

function methods.user(list, content)
  return methods.append(list, { role = 'user', content = content })
end

function methods.assistant(list, content, tool_calls)
  tool_calls = errors.unless_spilled(tool_calls)
  return methods.append(list, { role = 'assistant', content = content, tool_calls = tool_calls })
end

function methods.tool(list, content, tool_call_id)
  return methods.append(list, { role = 'tool', content = content, tool_call_id = tool_call_id })
end

function history.new() return setmetatable(json.array{}, List) end

-- record -> a note of how it was when last seen, by which an edit is noticed.
local seen = setmetatable({}, { __mode = 'k' })
local record_count = 0

-- Each table within `value`, with a shallow copy of it and its number of keys, in one flat list.
local function snapshot(value, into)
  if type(value) ~= 'table' then return into end
  local contents, count = tables.contents(value), 0
  for _, member in next, contents do
    into, count = snapshot(member, into), count + 1
  end
  into = into or {}
  return table.move({ contents, tables.copy(contents), count }, 1, 3, #into + 1, into)
end

local function is_unchanged(nested)
  for at = 1, #nested, 3 do
    local copy, left = nested[at + 1], nested[at + 2]
    for key, member in next, nested[at] do
      if copy[key] ~= member then return false end
      left = left - 1
    end
    if left ~= 0 then return false end
  end
  return true
end

local function text_bytes(content)
  if type(content) == 'string' then return #content end
  local bytes = 0
  for _, part in ipairs(type(content) == 'table' and content or {}) do
    if type(part) == 'table' and type(part.text) == 'string' then bytes = bytes + #part.text end
  end
  return bytes
end

local function look_at(record, at)
  errors.check(record, 'table', ('messages[%d]'):format(at))
  local note = {
    role = record.role, content = record.content, tool_calls = record.tool_calls,
    tool_call_id = record.tool_call_id, native = record.native,
  }
  local ok, copy = pcall(json.copy, note)
  if not ok then errors.misuse('messages[%d]: %s', at, errors.caught(copy)) end
  note.record, note.nested = record, snapshot(note.content, snapshot(note.tool_calls)) or false
  local call_bytes = copy.tool_calls and #json.encode(copy.tool_calls) or 0
  note.copy, note.bytes = copy, text_bytes(copy.content) + call_bytes
  seen[record] = note
  return note
end

-- This runs over the whole list in every round, so the usual case makes no call and no garbage.
local function still_starts_with(list, notes)
  for at = 1, #notes do
    local record, note = list[at], notes[at]
    if not (record == note.record and record.content == note.content and record.role == note.role
      and record.tool_calls == note.tool_calls and record.tool_call_id == note.tool_call_id
      and record.native == note.native and (not note.nested or is_unchanged(note.nested)))
    then
      return false
    end
  end
  return true
end

-- An outline has a note for each record of a list, and `spans` for the first `spanned` of them.
local outlines = setmetatable({}, { __mode = 'k' })

local function new_outline() return { notes = {}, bytes = 0, spans = json.array{}, spanned = 0 } end

local function check_for_a_gap(list)
  local count = #list
  for key in next, tables.contents(list) do
    if type(key) == 'number' and key > count then
      errors.misuse('messages[%d] is missing, though later records are there', count + 1)
    end
  end
end

-- Each round tells whether a list was found `edited` since the round before. A run that is catching
-- up then need not look where nothing was found, which would cost the square of a chat's length.
local round_count, found_edit = 0, nil
local conversations, conversation_count = setmetatable({}, { __mode = 'k' }), 0

-- `is_checked` says that no script has run since the list was last looked at.
local function outline_of(list, is_checked)
  local outline = outlines[list]
  is_checked = is_checked or host.was_unedited(round_count + 1)
  if outline and not (is_checked or still_starts_with(list, outline.notes)) then
    outline, found_edit = nil, true
    if conversations[list] then conversations[list].last = nil end
  end
  if not outline then check_for_a_gap(list) end
  outline = outline or new_outline()
  outlines[list] = outline
  local notes = outline.notes
  for at = #notes + 1, #list do
    local record = list[at]
    local note = seen[record]
    if not (note and still_starts_with({ record }, { note })) then note = look_at(record, at) end
    notes[at], outline.bytes = note, outline.bytes + note.bytes
  end
  return outline, outline.bytes // 4 + 4 * #notes
end

-- Numbers the notes that the host has not had, and adds them to `fresh`.
local function spans_of(outline, fresh)
  local notes, spans = outline.notes, outline.spans
  for at = outline.spanned + 1, #notes do
    local note, span = notes[at], spans[#spans]
    if not note.number then
      fresh[#fresh + 1] = note
      note.number, note.after = record_count + #fresh, span and span[1]
    end
    if span and note.after == span[1] then
      span[1], span[2] = note.number, span[2] + 1
    else
      spans[#spans + 1] = { note.number, 1 }
    end
  end
  outline.spanned = #notes
  return spans
end

local spec_notes = setmetatable({}, { __mode = 'k' })

local function describe(args, list, specs, fresh)
  local outline, estimate = outline_of(list, args.size) -- Its size has just been taken.
  local offered = new_outline()
  for at, spec in ipairs(specs) do
    spec_notes[spec] = spec_notes[spec] or { copy = spec }
    offered.notes[at] = spec_notes[spec]
  end
  args.tools = specs[1] and spans_of(offered, fresh)
  args.messages, args.new, args.edited = spans_of(outline, fresh), json.array{}, found_edit
  for at, note in ipairs(fresh) do args.new[at] = { after = note.after, record = note.copy } end
  return scheduler.post('round', args), estimate
end

-- Asks for a round with `args`, the list and the tools' specs. Returns the request and a rough
-- count of the list's tokens. If it can't be sent, no record is taken as known to the host.
function history.post_round(args, list, specs)
  local fresh = {}
  local ok, request, estimate = pcall(host.unhindered, describe, args, list, specs, fresh)
  for _, note in ipairs(fresh) do note[ok and 'copy' or 'number'] = nil end
  if not ok then
    outlines[list] = nil
    error(request, 0)
  end
  record_count, args.new = record_count + #fresh, nil
  round_count, found_edit = round_count + 1, nil
  return request, estimate
end

function history.estimate(list) return (select(2, host.unhindered(outline_of, list))) end

-- What is known of a list from round to round: its number, its size at the last count, and what
-- its loops and compactors note there.
function history.conversation(list)
  if not conversations[list] then
    conversation_count = conversation_count + 1
    conversations[list] = { number = conversation_count, counted = 0, estimated = 0 }
  end
  return conversations[list]
end

-- Gives a list other records. No round need find this edit, so a reload can make it at any turn.
function history.refill(list, records)
  for at = 1, math.max(#list, #records) do list[at] = records[at] end
  outlines[list], history.conversation(list).last = nil, nil
end

-- The provider's last count of a list, corrected by an estimate of what has changed since.
function history.tokens(list)
  local conversation = history.conversation(list)
  return math.max(conversation.counted + history.estimate(list) - conversation.estimated, 0)
end

return history
