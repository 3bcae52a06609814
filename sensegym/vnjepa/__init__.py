"""A re-creation of the paper's frozen VN-JEPA: a world model of tossed cubes, and its coasting traces."""
