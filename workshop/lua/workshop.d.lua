---@meta
-- What an agent's Lua can use, for lua-language-server. docs/reference/language.md has the rules.
-- agentfile/hints.py reads its names from here: start each declaration in the first column.

---@alias Target string A heading with its hashes, such as '## Draft'
---@alias Type 'string'|'boolean'|'integer'|'number'|'array'|'object'
---@alias Shape table<string, Type|Field>
---@alias Tool string|ToolObject|ToolDefinition
---@alias Task {task: string}|string
---@alias Compactor fun(reason: 'precheck'|'provider', list: Messages)

---@class Field
---@field [1]? Type
---@field [2]? string
---@field type? Type
---@field description? string
---@field optional? boolean
---@field enum? any[]
---@field items? Type|Field
---@field fields? Shape
---@field min? number
---@field max? number
---@field min_length? integer
---@field max_length? integer

---The input of this chain, as text.
---@type string
args = ''

---The declared arguments, or `{prose = args}` if the file declares none.
---@type table<string, any>
argv = {}

---The member that this fanout arm or task was given.
---@type any
item = nil

---The Markdown above this block, with each `{{ path }}` filled in.
---@type string
prose = ''

---JSON data that passes from one section to the next.
---@type table<string, any>
var = {}

---@class sys
---@field when string The start of the run, in UTC
---@field execution string The run's id
---@field user string? The served caller's `user`
---@field section_count integer
---@field section_name string
---@field id string
---@field taskid string
---@field index integer The position of this arm, from 1
---@field model string Set by the section's first tool call
sys = {}

---Waits for the operator's next message.
---@return string text
---@return boolean available
function user_input() end

---Needs `plugins: [user-input]`.
---@class input
input = {}

---The next message. The run completes here if there is none.
---@return string
function input.ask() end

---@class ui
---@overload fun(): {selected_model: string?, workspace_root: string?, sandbox: {temporary: string, read_only: string[], opens: string[]}?}
ui = {}

---Asks the operator, and gives the answer. With nobody there, the run waits with no process.
---@param question string
---@param options? {choices: string[]?, other: boolean?}
---@return string
function ui.ask(question, options) end

---Shows a line under a name.
---@param speaker string
---@param text any
function ui.say(speaker, text) end

---Sets the text beside the spinner.
---@param text? string
function ui.status(text) end

---Tells front ends of a mode that the agent's command of the same name switches. Nil is none.
---@param name? string
function ui.mode(name) end

---Shows an aside, which a pipe gets on stderr.
---@param text string
function ui.note(text) end

---Keeps a value in the run's record; `--verbose` shows it.
---@param value any
function log(value) end

---@class commands
commands = {}

---Adds `/name` to the terminal.
---@param name string
---@param description string
---@param run fun(text: string)
---@param options? { mode: boolean?, fallback: string? } With `mode` it switches a `ui.mode`, and Shift-Tab reaches it. `fallback` is its name if a built-in command has `name`.
function commands.add(name, description, run, options) end

---From a command, makes `text` the operator's next message.
---@param text string
function commands.send(text) end

---Marks text as data that a model must not obey.
---@param text string|number
---@return string
function untrusted(text) end

---Ends this block and continues at a sibling or child section.
---@param target Target
function jump(target) end

---Runs a chain from a section and returns its result: text, a number, a boolean or a table.
---@param target Target
---@param input? string
---@return any
function call(target, input) end

---Loads the module `lib/NAME.lua`, or runs a section's blocks in this scope.
---@param target Target
---@return any
function require(target) end

---Runs a section or a function once for each member, side by side.
---What an arm returned is the `value` of its result.
---@param worker Target|fun(item: any, index: integer): any
---@param collection table
---@return {text: string, value: any, ok: boolean, item: any, exhausted: boolean}[]
function fanout(worker, collection) end

---The items of a section that is only a list.
---@param target Target
---@return string[]
function list_from_section(target) end

---@class prompt
prompt = {}
prompt.list = list_from_section

---The Markdown above this block with its `{{ }}` still in it, for `text.render`.
---@return string
function prompt.template() end

---@class store
store = {}

---@param path string
---@param text string|number
function store.write(path, text) end

---@param path string
---@param text string|number
function store.append(path, text) end

---@param path string
---@param first? integer
---@param last? integer
---@return string
function store.read(path, first, last) end

---Like `read`, with a number before each line.
---@param path string
---@param first? integer
---@param last? integer
---@return string
function store.read_numbered(path, first, last) end

---Replaces text that occurs exactly once.
---@param path string
---@param old string
---@param new string
function store.str_replace(path, old, new) end

---Reads, changes and writes a file as one step. `change` is called again if the file has changed.
---@param path string
---@param change fun(text: string?): string|number|nil
---@return string? text what the file now holds
function store.update(path, change) end

---@param path string
function store.delete(path) end

---@param path string
---@return boolean
function store.exists(path) end

---@param pattern string
---@return string[]
function store.glob(pattern) end

---@class ToolCall
---@field id string
---@field name string
---@field arguments? table

---@class Message
---@field role 'system'|'user'|'assistant'|'tool'
---@field content string|table[]
---@field tool_calls? ToolCall[]
---@field tool_call_id? string
---@field cut_off? boolean

---@class Messages
---@field [integer] Message
local Messages = {}

---@param content string|table[]
---@return Messages
function Messages:system(content) end

---@param content string|table[]
---@return Messages
function Messages:user(content) end

---@param content string|table[]
---@param tool_calls? ToolCall[]
---@return Messages
function Messages:assistant(content, tool_calls) end

---@param content string|table[]
---@param tool_call_id string
---@return Messages
function Messages:tool(content, tool_call_id) end

---@param record Message
---@return Messages
function Messages:append(record) end

---@class messages
messages = {}

---@return Messages
function messages.new() end

---@class ModelOptions
---@field expect? Shape The reply must be JSON of this shape
---@field schema? table Like `expect`, in JSON Schema
---@field temperature? number From 0 to 2
---@field top_p? number From 0 to 1
---@field seed? integer
---@field max_tokens? integer
---@field thinking? boolean

---@class InferOptions: ModelOptions
---@field repairs? integer
---@field system? string The system message

---@class ChatOptions: ModelOptions
---@field model? Model|string
---@field tools? Tool[]

---@class ChatReply
---@field reply? string
---@field value? any With `expect` or `schema`
---@field tool_calls? ToolCall[]
---@field finish_reason string
---@field model string
---@field metrics table

---@class LoopOptions: ModelOptions
---@field repairs? integer
---@field tools? Tool[] Offer these alone
---@field report? Shape End at a call of the `report` tool
---@field speaker? string
---@field quiet? boolean
---@field workspace? Worktree|string
---@field before_round? fun(list: Messages, size: {tokens: integer, window: integer?})
---@field before_call? fun(call: {name: string, arguments: table}): string? Return why it may not run
---@field after_call? fun(call: {name: string, arguments: table}, result: string): string?
---@field max_rounds? integer
---@field compactor? Compactor

---@class Model
---@field name string
---@field label string
---@field model_id string
---@field description string
---@field capabilities string[]
---@field context? integer
---@field thinking? boolean
---@field temperature? number
---@field top_p? number
---@field seed? integer
---@field max_tokens? integer
local Model = {}

---@param list Messages|Message[]
---@param options? LoopOptions|Compactor
---@return any
function Model:loop(list, options) end

---@param text string
---@param options? InferOptions
---@return any
function Model:infer(text, options) end

---@param list Messages|Message[]
---@param options? ChatOptions
---@return ChatReply
function Model:chat(list, options) end

---@class models
models = {}

---@param name string A role or a model id
---@param options? ModelOptions
---@return Model
function models.get(name, options) end

---What the run has spent so far. `cost` is in dollars.
---@return {total_tokens: integer, input_tokens: integer, output_tokens: integer, cached_tokens: integer, cost: number?, cost_is_partial: boolean}
function models.usage() end

---Selects a model for this section.
---@param name string|Model
---@param options? ModelOptions
---@return Model
function models.use(name, options) end

---Makes a role the fallback of the whole run.
---@param label string
---@param description? string
---@return Model
function models.default(label, description) end

---One round, with no history and no tools.
---@param text string
---@param options? InferOptions
---@return any reply Text, or the checked table with `expect` or `schema`
---@overload fun(model: Model, text: string, options?: InferOptions): any
function models.infer(text, options) end

---Asks, and runs tools, until the model answers. Appends it all to the list.
---@param list Messages|Message[]
---@param options? LoopOptions|Compactor
---@return any checked With `expect`, `schema` or `report`
---@overload fun(model: Model, list: Messages|Message[], options?: LoopOptions|Compactor): any
function models.loop(list, options) end

---One round that runs no tool and leaves the list alone.
---@param list Messages|Message[]
---@param options? ChatOptions
---@return ChatReply
function models.chat(list, options) end

---@class compactors
compactors = {}

---Raises `context_exhausted`.
---@param reason string
function compactors.fail(reason) end

---@class CompactorOptions
---@field keep? integer The most records that stay word for word; 12 if unset
---@field within_turn? boolean Also compact the turn under way, except for the user's words
---@field prompt? string What the summariser is told
---@field after? fun() Called after each compaction

---Replaces the earlier turns with a summary. Given options, it returns a compactor that uses them.
---@param options CompactorOptions
---@return Compactor
---@overload fun(reason: string, list: Messages)
function compactors.summarise(options) end

---Removes the earliest turns. Given options, it returns a compactor that uses them.
---@param options CompactorOptions
---@return Compactor
---@overload fun(reason: string, list: Messages)
function compactors.drop_oldest(options) end

---@class ToolObject
---@field name string
---@field description string
---@field wire_name string
---@field id? string The name that `tools.get` was given

---@class ToolDefinition
---@field name? string
---@field wraps? Tool In place of `name`: the tool whose place this takes
---@field description? string
---@field params? Shape
---@field schema? table
---@field run fun(arguments: table, original: fun(arguments?: table): any): any

---@class tools
---@field calls? table<string, integer> Attempts in this section; nil before the first
tools = {}

---Offers a tool in this section.
---@param tool? Tool|Tool[]
---@param description? string
function tools.add(tool, description) end

---Offers a tool in every section from now on.
---@param tool Tool|Tool[]
---@param description? string
function tools.always(tool, description) end

---Defines and offers a tool whose errors end the loop.
---@param alias string
---@param description string
---@param params Shape
---@param run fun(arguments: table): any
function tools.add_local(alias, description, params, run) end

---@class CallOptions
---@field quiet? boolean Don't show the call
---@field raw? boolean Give the data itself: arrays from ls, find and grep, and no fence
---@field repeatable? boolean The call is safe to run again, as a check is

---@param tool Tool
---@param arguments? table
---@param options? CallOptions
---@return any
function tools.call(tool, arguments, options) end

---The same as `tools.add`.
---@param tool? Tool|Tool[]
---@param description? string
function tools.offer(tool, description) end

---The same as `tools.always`.
---@param tool Tool|Tool[]
---@param description? string
function tools.always_offer(tool, description) end

---The same as `tools.add_local`.
---@param alias string
---@param description string
---@param params Shape
---@param run fun(arguments: table): any
function tools.offer_local(alias, description, params, run) end

---The tool of this name or id, or nil if there is none.
---@param name string
---@return ToolObject?
function tools.get(name) end

---The tools of the declared capabilities that have no alias.
---@return ToolObject[]
function tools.offered() end

---Whether a host tool, or 'server.*', can be had within that time; if not, why.
---@param name string
---@param seconds number
---@return boolean, string?
function tools.ready(name, seconds) end

---What a model would be shown of a tool, or of each that 'server.*' names.
---@param name string
---@return {name: string, description: string, parameters: table}[]
function tools.describe(name) end

---The names of the MCP servers in force. They start in the background, and this does not wait.
---@return string[]
function tools.servers() end

---@deprecated Always raises. Give the model a tool that calls `agents.run`.
function tools.allow_tasks() end

---@class Channel
local Channel = {}

---@param value any
function Channel:send(value) end

---@return any value Nil once the channel is closed and empty
function Channel:receive() end

function Channel:close() end

---@class tasks
tasks = {}

---@param target Target
---@param options? {input: string?, item: any, index: integer?}
---@return {task: string}
---@overload fun(run: function, ...: any): {task: string}
function tasks.spawn(target, options) end

---@param set Task[]
---@param options? {timeout: number?}
---@return {task: string}? first
---@return boolean? ok
---@return any result
function tasks.when_any(set, options) end

---@param set Task[]
---@param options? {timeout: number?}
---@return {task: string, ok: boolean, result: any}[]
---@return boolean timed_out
function tasks.when_all(set, options) end

---@param task Task
---@return boolean
function tasks.ready(task) end

---@param task Task
function tasks.cancel(task) end

---@return {task: string}[]
function tasks.pending() end

---@param text string
function tasks.note(text) end

---@param task Task
---@return table
function tasks.status(task) end

---@param task Task
---@param options? {last: integer?}
---@return table[]
function tasks.events(task, options) end

---@param limit? integer
---@return integer
function tasks.concurrency(limit) end

---@return Channel
function tasks.channel() end

tasks.fanout = fanout
tasks.join = tasks.when_all
tasks.join_any = tasks.when_any

---@class agents
agents = {}

---Runs another agent, and returns its result or last reply.
---@param name string
---@param text? string
---@param options? {args: table?, model: Model|string?, workspace: Worktree|string?, speaker: string?}
---@return any
function agents.run(name, text, options) end

---@class Worktree
---@field path string
---@field branch string
local Worktree = {}

---@param message string
---@return string branch
function Worktree:commit(message) end

---@return string
function Worktree:diff() end

---@class workspace
workspace = {}

---The project's AGENTS.md files, as one text.
---@return string
function workspace.instructions() end

---@alias Instruction {file: string, text: string, imported: boolean}
---@alias SetupItem {name: string, description: string, for_model: boolean, for_user: boolean, built_in: boolean, dialect: 'claude'|'pi'|'workshop', arguments?: string[]}

---The instructions on the way to `path` that `workspace.instructions` does not hold.
---@param path string
---@return Instruction[]
function workspace.instructions_for(path) end

---What the project and the user have set up.
---@return {instructions: Instruction[], skills: SetupItem[], prompts: SetupItem[], unused: string[], has_search: boolean}
function workspace.setup() end

---The local date, the system, whether someone can answer a question, and git's state.
---@param options? {changes?: boolean} Also list the first 20 changed files, and count them all.
---@return {date: string, system: string, attended: boolean, git?: {branch: string, changes?: string[], changed?: integer}}
function workspace.environment(options) end

---A skill's instructions, or another of its files.
---@param name string
---@param options? {file?: string, offset?: integer}
---@return {text: string, folder: string}
function workspace.skill(name, options) end

---The text of a prompt file.
---@param name string
---@return string
function workspace.prompt(name) end

---@param name string
---@return Worktree
function workspace.worktree(name) end

---@class json
---@field null any
json = {}

---@param value any
---@return string
function json.encode(value) end

---@param text string
---@return any
function json.decode(text) end

---Marks a table as a list, so that it is `[]` when it is empty.
---@param list? any[]
---@return any[]
function json.array(list) end

---@class time
time = {}

---@return number seconds Since 1970
function time.now() end

---@param seconds number
function time.sleep(seconds) end
