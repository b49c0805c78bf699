"""What people look at: progress, reports and plots."""
