"""What a run says about itself: as text, as a page, and as files beside the weights."""
