"""One reader per checkpoint layout: Location -> Model. A reader looks at headers and configs, never at weights."""
