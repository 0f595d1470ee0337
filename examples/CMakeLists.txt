add_executable(movielens movielens.cc)
target_link_libraries(movielens PRIVATE embertier::embertier absl::str_format absl::strings
  embertier_options)
