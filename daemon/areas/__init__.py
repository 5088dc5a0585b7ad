"""One folder for each thing that users do, with its routes and its drivers or workflows."""
