"""All that the host knows of DSPy's insides. Below this package there are only plain steps and plain functions.

call.py          which RLM or Flex call is using an interpreter, and what each of its steps is for
compatibility.py the private names that we use, and what is refused when one is missing
fields.py        the checks on a call's inputs, and the fitting of its answer to the output fields
tools.py         DSPy's wrappers around the user's tools
bridge.py        DSPy's own route for values and tool calls, once the guest has imported dspy
prompt.py        what the model is told about its sandbox
async_call.py    `asyncify`

No module or class of DSPy's is changed: only objects that it made for the one call.
"""
