-- The wall around a run. All that is inside, the language library too, may come from a stranger's
-- recording, so it gets no Python object and no way to load bytecode or to outlast a cancel.
-- Only scalars cross: answers come in through `step`, and the rest leaves through `send`.
local deliver, is_cancelled, was_unedited, set_cap, heap_limit = ...

local sethook, getinfo = debug.sethook, debug.getinfo
local POLL_EVERY = 20000
-- The library has more room than scripts, so that it can still report their running out.
local LIBRARY_LIMIT = heap_limit * 3 + 8 * 1024 * 1024

local cancelled, cap = false, 0

local function poll()
  cancelled = cancelled or is_cancelled()
  if cancelled then error('cancelled', 0) end
end

-- Whatever catches errors goes through here, so that a cancel can't be caught.
local function unless_cancelled(ok, ...)
  if not ok then poll() end
  return ok, ...
end

local function limit_heap(bytes)
  local before = cap
  cap = bytes
  set_cap(bytes)
  return before
end

-- Stored runs keep their own copy of the library, so `host` may gain functions but lose none.
local host = { yield = coroutine.yield, can_yield = coroutine.isyieldable }

function host.send(kind, text)
  assert(type(kind) == 'string' and type(text) == 'string')
  deliver(kind, text)
  poll()
end

function host.was_unedited(round) return was_unedited(math.tointeger(round)) end

function host.load(code, name, env) return load(code, name, 't', env or {}) end

function host.coroutine(body)
  local thread = coroutine.create(body)
  sethook(thread, poll, '', POLL_EVERY)
  return thread
end

-- Returns whether the thread has ended, and what it returned or raised.
function host.resume(thread)
  local before = limit_heap(heap_limit)
  local ok, value = coroutine.resume(thread)
  limit_heap(before)
  return coroutine.status(thread) == 'dead', unless_cancelled(ok, value)
end

-- For the library's own bounded work on a script's data: more room, and no hook to slow it.
function host.unhindered(work, ...)
  local before = limit_heap(LIBRARY_LIMIT)
  sethook()
  local ok, first, second = pcall(work, ...)
  sethook(poll, '', POLL_EVERY)
  limit_heap(before)
  if not ok then error(first, 0) end
  return first, second
end

function host.frame(level)
  local info = getinfo(level + 1, 'Sl')
  if info then return info.source, info.currentline end
end

string.dump = nil
getmetatable('').__metatable = false

local inside = {
  host = host, string = string, table = table, math = math, utf8 = utf8, _VERSION = _VERSION,
  assert = assert, error = error, getmetatable = getmetatable, ipairs = ipairs, next = next,
  pairs = pairs, rawequal = rawequal, rawget = rawget, rawset = rawset, select = select,
  tonumber = tonumber, tostring = tostring, type = type,
}

function inside.pcall(...) return unless_cancelled(pcall(...)) end
function inside.xpcall(...) return unless_cancelled(xpcall(...)) end

function inside.setmetatable(value, meta)
  -- Finalisers run with hooks off, where nothing could stop them.
  if type(meta) == 'table' and rawget(meta, '__gc') ~= nil then error('__gc is not allowed', 2) end
  return setmetatable(value, meta)
end

-- The host compiles each module of the library from its text, and gives the bytecode or the fault.
local compiled, faults, loaded = {}, {}, {}

function inside.require(name)
  if loaded[name] == nil then
    local bytecode = assert(compiled[name], faults[name] or 'the library has no such module')
    loaded[name] = assert(load(bytecode, name, 'b', inside))() or true
  end
  return loaded[name]
end

local function add_module(name, bytecode, fault) compiled[name], faults[name] = bytecode, fault end

local function advance(request, text) inside.require('main')(request, text) end

-- The cap is off whenever Python pushes data: running out of memory there aborts the process.
local function step(request, text)
  limit_heap(LIBRARY_LIMIT)
  sethook(poll, '', POLL_EVERY)
  local ok, fault = pcall(advance, request, text)
  sethook()
  limit_heap(0)
  if not ok then return type(fault) == 'string' and fault or 'an error with no message' end
end

return add_module, step
