def pytest_collection_modifyitems(items):
    """Start the guest first. It takes longest, and the other worker runs the rest meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_guest.py")
