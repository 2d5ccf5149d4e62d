"""Readers of users' files, and the built-in word lists."""

from nnassay.data._kinds import (
    Choice,
    Completion,
    Contrast,
    Conversation,
    Item,
    Message,
    TaskItem,
    Text,
)
from nnassay.data._numbers import to_numbers
from nnassay.data._split import Split, split_task
from nnassay.data._table import Table, load_table, read_table, table_digest
from nnassay.data._task import (
    Task,
    TaskSource,
    bank_prose,
    bank_tasks,
    load_task,
    load_tasks,
    parse_fields,
)
from nnassay.data._template import Template
from nnassay.data._text import path_of, read_text
from nnassay.data.sets import DataSet, Examples, check_labels, data_set_of, labels_of, load_data_set

__all__ = [
    "Choice",
    "Completion",
    "Contrast",
    "Conversation",
    "DataSet",
    "Examples",
    "Item",
    "Message",
    "Split",
    "Table",
    "Task",
    "TaskItem",
    "TaskSource",
    "Template",
    "Text",
    "bank_prose",
    "bank_tasks",
    "check_labels",
    "data_set_of",
    "labels_of",
    "load_data_set",
    "load_table",
    "load_task",
    "load_tasks",
    "parse_fields",
    "path_of",
    "read_table",
    "read_text",
    "split_task",
    "table_digest",
    "to_numbers",
]
