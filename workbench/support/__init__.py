"""What every package needs: errors, files, stored formats, results and progress. Nothing here imports torch."""
