"""What runs on the node. Its start-up is paid for each job, so it imports little."""
