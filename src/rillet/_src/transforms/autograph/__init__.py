"""AutoGraph: Python control flow on traced tensors becomes If and While.

`conversion` finds a function's `source` and has it rewritten (`statements` and `expressions`, helped by
`analysis`) into calls of `runtime`. Those behave as plain Python until they meet a tensor, and then hand over
to `branching` and `looping`, which pass the function's variables (`state`) through the graph.
"""
