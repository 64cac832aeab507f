"""The parity gate, its data and its reports."""
