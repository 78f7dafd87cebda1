"""What the export costs on the user's own task: accuracy or error on labelled data, before and after."""
