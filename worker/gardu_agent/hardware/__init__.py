"""GPUs and the links between them. One file a vendor, behind `vendor.Vendor`."""
