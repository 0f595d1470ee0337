add_executable(movielens movielens.cc ../api/cli/text_table.cc)
target_link_libraries(movielens PRIVATE embertier_core)
