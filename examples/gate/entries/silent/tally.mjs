// Broken: succeeds without doing anything.
process.exit(0);
