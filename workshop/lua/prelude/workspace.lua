-- The `workspace` table: the project's instructions, and git worktrees to work in.
local errors = require 'errors'
local scheduler = require 'scheduler'

local workspace = {}

function workspace.instructions()
  return scheduler.look_up('instructions', { workspace = scheduler.task.chain.agent.workspace })
end

function workspace.worktree(name)
  errors.check_name(name, 'the name of a worktree')
  local function git(action, message)
    local args = { action = action, name = name, message = message }
    return scheduler.ask('worktree', args, 'tool_call')
  end
  local tree = git('add') -- its path and branch
  function tree.commit(_, message)
    return git('commit', errors.check(message, 'string', 'the message of tree:commit(message)'))
  end
  function tree.diff() return git('diff') end
  return tree
end

return workspace
