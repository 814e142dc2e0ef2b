"""rlrun's optional parts, and the modules by which each is seen to be installed."""

from rlrun.probe.needs import Extra

DATA = Extra("data", ("datasets", "pyarrow"))
EMBEDDED = Extra("embedded", ("torch", "transformers", "peft"))
GYM = Extra("gym", ("reasoning_gym",))
IMPORT = Extra("import", ("tree_sitter", "tree_sitter_bash"))
MATH = Extra("math", ("math_verify",))
PLOTS = Extra("plots", ("matplotlib", "jinja2"))
WANDB = Extra("wandb", ("wandb",))
ALL = (DATA, EMBEDDED, GYM, IMPORT, MATH, PLOTS, WANDB)
