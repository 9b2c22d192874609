"""The list of the tools that come with Workshop."""

from workshop.config.values import WebConfig
from workshop.tools import web
from workshop.tools.base import Tool
from workshop.tools.files import change, read, search
from workshop.tools.shell import bash, jobs


def built_in_tools(web_config: WebConfig) -> dict[str, Tool]:
    tools = [*read.TOOLS, *change.TOOLS, *search.TOOLS, *bash.TOOLS, *jobs.TOOLS]
    tools += web.tools(web_config)
    return {tool.name: tool for tool in tools}
