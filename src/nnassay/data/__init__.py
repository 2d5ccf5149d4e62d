"""Readers of users' tasks, tables and data sets, and the built-in ones. None needs torch."""

from nnassay.data._fields import parse_fields
from nnassay.data._files import path_of, read_text
from nnassay.data._grids import column_key, column_name
from nnassay.data._kinds import (
    Choice,
    Completion,
    Contrast,
    Conversation,
    Item,
    Message,
    TaskItem,
    Template,
    Text,
)
from nnassay.data._numbers import to_numbers
from nnassay.data._table import Table, load_table, read_table, table_digest
from nnassay.data._task import Split, Task, split_task
from nnassay.data._task_files import TaskSource, bank_prose, bank_tasks, load_task, load_tasks
from nnassay.data.sets import BUILT_IN as BUILT_IN_SETS
from nnassay.data.sets import DataSet, Examples, check_labels, data_set_of, labels_of, load_data_set

__all__ = [
    "BUILT_IN_SETS",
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
    "column_key",
    "column_name",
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
