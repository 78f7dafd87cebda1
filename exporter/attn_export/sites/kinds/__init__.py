"""One file for each kind of site. Each claims its layers, observes them, drafts their plan and runs it."""
