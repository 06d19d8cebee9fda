"""(problem, candidate, target) to a verdict. Callers use `client.Evaluator`; docs/evaluator.md has the design."""
