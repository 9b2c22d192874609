"""Agent files: finding them, and turning their text into plain values."""

from workshop.agentfile.agent import Agent, Arg, Block, Capability, Role, Section, StoreFile
from workshop.agentfile.arguments import build_args, defaulted
from workshop.agentfile.catalog import Catalog, Entry
from workshop.agentfile.faults import AgentFileError, Fault
from workshop.agentfile.parser import parse

__all__ = [
    "Agent",
    "AgentFileError",
    "Arg",
    "Block",
    "Capability",
    "Catalog",
    "Entry",
    "Fault",
    "Role",
    "Section",
    "StoreFile",
    "build_args",
    "defaulted",
    "parse",
]
