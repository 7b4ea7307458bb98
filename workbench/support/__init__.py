"""What every package needs: errors, files, stored formats, results, progress, and helpers on tensors and figures."""
